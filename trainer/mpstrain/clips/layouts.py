"""Takes the root's pose and the joint angles out of each layout of file."""

import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from mpstrain.clips import columns
from mpstrain.clips.motion import Floats, Unusable, joint_names

MAX_BYTES = 2**30
# Each array that is read has these names in other people's files.
_ALIASES = {
    "fps": (),
    "joint_pos": ("dof_positions", "dof_pos"),
    "body_pos_w": ("body_positions",),
    "body_quat_w": ("body_rotations",),
    "body_lin_vel_w": ("body_linear_velocities",),
    "body_ang_vel_w": ("body_angular_velocities",),
    "root_pos": (),
    "root_rot": (),
    "joint_names": ("dof_names",),
    "body_names": (),
}
# Spreadsheets also separate cells with semicolons or tabs, and may quote them.
_AS_PLAIN_CSV = str.maketrans(";\t", ",,", '"')
_W_FIRST = [3, 0, 1, 2]


class Found(NamedTuple):
    qpos: Floats
    fps: Floats | None
    layout: str
    # This is the base's linear and angular velocity as the file gives them. It serves only for a remark.
    base_twist: Floats | None = None


def read_csv(path: Path, model: mujoco.MjModel) -> Found:
    needed = f"{model.nq} numbers such as 0.5, between commas: a position, a quaternion as x, y, z, w, and the joints"
    try:
        # numpy warns of an empty file, which is refused below.
        with warnings.catch_warnings(action="ignore"), path.open(encoding="utf-8-sig") as file:
            lines = (line.translate(_AS_PLAIN_CSV).rstrip(", \n") for line in file)
            # A comment needs the space, or a row that starts with a spreadsheet's #N/A would vanish.
            rows = np.loadtxt(lines, delimiter=",", comments="# ", ndmin=2)
    except ValueError as error:
        raise Unusable(
            f"cannot be read ({error!s:.200}). Save it as UTF-8, with no header. A row has {needed}."
        ) from None
    if rows.shape[1] != model.nq:
        raise Unusable(f"has {rows.shape[1] if rows.size else 0} columns. A row needs {needed}.")
    qpos = np.hstack((rows[:, :3], rows[:, 3:7][:, _W_FIRST], rows[:, 7:]))
    return Found(qpos, None, "CSV, with the joints in MuJoCo's order")


def read_npz(path: Path, model: mujoco.MjModel) -> Found:
    arrays = _arrays(path)
    has_bodies = "body_pos_w" in arrays or "root_pos" not in arrays
    needed = ("joint_pos", "body_pos_w", "body_quat_w") if has_bodies else ("joint_pos", "root_pos", "root_rot")
    if missing := [name for name in needed if name not in arrays]:
        raise Unusable(f"lacks {', '.join(missing)}. A clip needs {', '.join(needed)}.")
    for name in needed:
        if not np.isfinite(arrays[name]).all():
            raise Unusable(f"has NaN or infinity in {name}. Cut those frames.")
    angles, fps = _angles(arrays, model), arrays.get("fps")
    if not has_bodies:
        position, quat = _shaped(arrays, "root_pos", (len(angles), 3)), _shaped(arrays, "root_rot", (len(angles), 4))
        return Found(np.hstack((position, quat[:, _W_FIRST], angles)), fps, "NPZ with a root and no bodies, as GMR's")

    names = arrays.get("body_names")
    count = len(names) if names else np.atleast_3d(arrays["body_pos_w"]).shape[1]
    positions = _shaped(arrays, "body_pos_w", (len(angles), count, 3))
    quats = _shaped(arrays, "body_quat_w", (len(angles), count, 4))
    fit = columns.best_fit(model, columns.Stored(angles, positions, quats, names), is_ordered="joint_names" in arrays)
    qpos = np.hstack((positions[:, fit.base], quats[:, fit.base], angles[:, fit.order]))
    twists = [arrays.get(name, np.empty(0)) for name in ("body_lin_vel_w", "body_ang_vel_w")]
    twist = (
        np.hstack([part[:, fit.base] for part in twists]) if {t.shape for t in twists} == {positions.shape} else None
    )
    return Found(qpos, fps, f"NPZ with {count} bodies, and the joints {fit.description}", twist)


def _arrays(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
                raise Unusable(f"unpacks to {size:,} bytes, over the limit of {MAX_BYTES:,}. Split it.")
        with np.load(path, allow_pickle=False) as file:
            found = {ours: file[name] for ours, others in _ALIASES.items() for name in (*others, ours) if name in file}
        return {
            name: array.astype(str).ravel().tolist() if name.endswith("_names") else array.astype(np.float64)
            for name, array in found.items()
        }
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise Unusable(f"cannot be read ({error}). It must be an NPZ file of plain arrays, or a .csv file.") from None


def _angles(arrays: dict[str, Any], model: mujoco.MjModel) -> Floats:
    """Returns the joints' columns: in the model's order if the file names them, and else as they stand."""
    ours = joint_names(model)
    theirs, angles = arrays.get("joint_names", ours), arrays["joint_pos"]
    if absent := [name for name in ours if name not in theirs]:
        raise Unusable(f"has no {absent[0]}, so it is for another robot. Retarget it to this one.")
    # holosoma puts the root's seven numbers before the joints'.
    if angles.ndim != 2 or angles.shape[1] not in (len(theirs), len(theirs) + 7):
        raise Unusable(
            f"has joint_pos of shape {angles.shape}, where this robot needs {len(theirs)} columns. "
            "Is it for another robot? With joint_names, it may have more."
        )
    if len(angles) < 2:
        raise Unusable(f"has {len(angles)} frames, and needs at least 2.")
    chosen: Floats = angles[:, -len(theirs) :][:, [theirs.index(name) for name in ours]]
    return chosen


def _shaped(arrays: dict[str, Any], name: str, shape: tuple[int, ...]) -> Floats:
    array: Floats = arrays[name]
    if array.shape != shape:
        raise Unusable(f"has {name} of shape {array.shape}, where its other arrays need {shape}. Export it again.")
    return array
