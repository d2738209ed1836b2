"""Takes a motion out of each layout of file that people have: the root's pose, the joint angles and the frame rate.

Many files name nothing, and mjlab's and Isaac Lab's have the same shapes. Only the right order of joints puts the
model's bodies where the file has its own.
"""

import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# A clip's bodies may lie this many metres from where its joint angles put the model's.
_MAX_MISFIT = 0.05
_FRAMES_COMPARED = 15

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


class Unusable(Exception):
    """Its message goes on from the words "the clip PATH"."""


class Motion(NamedTuple):
    # Each row is a frame as MuJoCo holds it: a position, a unit quaternion as w, x, y, z, and the joints in order.
    qpos: Floats
    fps: float

    @property
    def seconds(self) -> float:
        return (len(self.qpos) - 1) / self.fps

    def resampled(self, fps: float) -> "Motion":
        at = np.arange(int(self.seconds * fps + 1e-6) + 1) * (self.fps / fps)
        before = np.minimum(at.astype(int), len(self.qpos) - 2)
        start, end = self.qpos[before], self.qpos[before + 1]
        # q and -q are one rotation, and blending across such a flip would pass through zero.
        end[:, 3:7] *= np.where((start[:, 3:7] * end[:, 3:7]).sum(axis=1, keepdims=True) < 0, -1, 1)
        blended = start + (at - before)[:, None] * (end - start)
        blended[:, 3:7] /= np.linalg.norm(blended[:, 3:7], axis=1, keepdims=True)
        return Motion(blended, fps)

    def velocities(self, model: mujoco.MjModel) -> Floats:
        """Returns MuJoCo's qvel for each frame, from the frames on either side of it."""
        last = len(self.qpos) - 1
        qvel = np.zeros((last + 1, model.nv))
        for frame, row in enumerate(qvel):
            before, after = max(frame - 1, 0), min(frame + 1, last)
            mujoco.mj_differentiatePos(model, row, (after - before) / self.fps, self.qpos[before], self.qpos[after])
        return qvel


def joint_names(model: mujoco.MjModel) -> list[str]:
    return [model.joint(index).name for index in range(1, model.njnt)]


def sample_frames(count: int, most: int) -> NDArray[np.intp]:
    return np.unique(np.linspace(0, count - 1, most).astype(np.intp))


class Stored(NamedTuple):
    angles: Floats
    positions: Floats
    quats: Floats
    body_names: list[str] | None


class Fit(NamedTuple):
    base: int
    # This gives the column of each of the model's joints.
    order: NDArray[np.intp]
    description: str


def best_fit(model: mujoco.MjModel, stored: Stored, *, is_ordered: bool) -> Fit:
    """`is_ordered` says that names have put the joints into the model's order already."""
    orders = {"matched by name" if is_ordered else "in MuJoCo's order": np.arange(model.njnt - 1)}
    if not is_ordered:
        orders["in Isaac Lab's order"] = _breadth_first(model)
    fits = [Fit(base, order, description) for base in _bases(model, stored) for description, order in orders.items()]
    (misfit, body), fit = min(((_misfit(model, stored, fit), fit) for fit in fits), key=lambda pair: pair[0])
    if misfit > _MAX_MISFIT:
        raise Unusable(
            f"puts {body} {misfit:.2f} m from where its joint angles put the robot's. It is for another robot, has "
            "its joints in an order that needs joint_names, or has x, y, z, w quaternions."
        )
    return fit


def _bases(model: mujoco.MjModel, stored: Stored) -> list[int]:
    base = model.body(model.jnt_bodyid[0]).name
    if stored.body_names:
        if base not in stored.body_names:
            raise Unusable(f"has no {base}, so it is for another robot. Retarget it to this one.")
        return [stored.body_names.index(base)]
    if not stored.positions.shape[1]:
        raise Unusable(f"has no bodies. It needs at least {base}.")
    # Some files have the world before the base.
    return [0, 1][: stored.positions.shape[1]]


def _breadth_first(model: mujoco.MjModel) -> NDArray[np.intp]:
    """Isaac Lab lists the joints by their depth in the tree."""
    depths = np.zeros(model.nbody)
    for body in range(1, model.nbody):
        depths[body] = depths[model.body_parentid[body]] + model.body_jntnum[body]
    return np.argsort(np.argsort(depths[model.jnt_bodyid[1:]], kind="stable"))


def _misfit(model: mujoco.MjModel, stored: Stored, fit: Fit) -> tuple[float, str]:
    """Returns the distance of the body that fits worst, and its name."""
    data, jointed, apart = mujoco.MjData(model), np.unique(model.jnt_bodyid), []
    for frame in sample_frames(len(stored.angles), _FRAMES_COMPARED):
        base = *stored.positions[frame, fit.base], *stored.quats[frame, fit.base]
        data.qpos = *base, *stored.angles[frame, fit.order]
        mujoco.mj_kinematics(model, data)
        apart.append(np.linalg.norm(data.xpos[jointed, None] - stored.positions[frame], axis=2))
    # This has a row for each of the model's bodies, and a column for each of the file's.
    distances, names = np.mean(apart, axis=0), [model.body(body).name for body in jointed]
    if stored.body_names:
        shared = (name for name in names if name in stored.body_names)
        return max((distances[names.index(name), stored.body_names.index(name)], name) for name in shared)
    if distances.shape[1] < len(names):
        return max((nearest, f"body {column}") for column, nearest in enumerate(distances.min(axis=0)[fit.base :]))
    return max(zip(distances.min(axis=1), names, strict=True))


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
    fit = best_fit(model, Stored(angles, positions, quats, names), is_ordered="joint_names" in arrays)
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
