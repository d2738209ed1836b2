"""Takes a motion out of each layout of file that people have: the root's pose, the joint angles and the frame rate.

Many files name nothing, and mjlab's and Isaac Lab's have the same shapes. Only the right order of joints puts the
model's bodies where the file has its own.
"""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

from mpstrain.robots.clip_tables import Unusable, read_table, refuse_a_large_archive

Floats = NDArray[np.float64]

# A clip's bodies may lie this many metres from where its joint angles put the model's.
_MAX_MISFIT = 0.05
_FRAMES_COMPARED = 15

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
ORDERS = ("xyzw", "wxyz")
_BONES_SEED = [f"root_{kind}{axis}" for kind in ("translate", "rotate") for axis in "XYZ"]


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
    quaternion: str


def best_fit(model: mujoco.MjModel, stored: Stored, *, is_ordered: bool) -> Fit:
    """`is_ordered` says that names have put the joints into the model's order already."""
    orders = {"matched by name" if is_ordered else "in MuJoCo's order": np.arange(model.njnt - 1)}
    if not is_ordered:
        orders["in Isaac Lab's order"] = _breadth_first(model)
    fits = [
        Fit(base, order, description, quaternion)
        for base in _bases(model, stored)
        for description, order in orders.items()
        for quaternion in reversed(ORDERS)
    ]
    (misfit, body), fit = min(((_misfit(model, stored, fit), fit) for fit in fits), key=lambda pair: pair[0])
    if misfit > _MAX_MISFIT:
        raise Unusable(
            f"puts {body} {misfit:.2f} m from where its joint angles put the robot's. It is for another robot, or "
            "has its joints in an order that needs joint_names."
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
        base = *stored.positions[frame, fit.base], *w_first(stored.quats[frame, fit.base], fit.quaternion)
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
    # The quaternion in `qpos` has one of these orders. The first is the usual one for this layout.
    orders: tuple[str, ...] = ("wxyz",)


def w_first(quats: Floats, order: str) -> Floats:
    return quats[..., [order.index(letter) for letter in "wxyz"]]


def read_rows(path: Path, model: mujoco.MjModel) -> Found:
    rows, header = read_table(path)
    if _BONES_SEED[0] in header:
        return _bones_seed(dict(zip(header, rows.T, strict=True)), model)
    fps = None
    # A first column that rises evenly counts frames or seconds.
    if rows.shape[1:] == (model.nq + 1,) and len(rows) > 1 and (step := np.diff(rows[:, 0])).min() > 0.9 * step.max():
        if header and re.fullmatch(r"(?i)(t|time|seconds)[ _(]*(s|sec)?\)?", header[0]):
            fps = np.round(1 / step.mean(), 3)
        rows, header = rows[:, 1:], header[1:]
    if rows.shape[1:] != (model.nq,):
        raise Unusable(
            f"has {rows.shape[1] if rows.size else 0} columns. A row needs {model.nq} numbers: a position, a "
            "quaternion and the joints."
        )
    ours, theirs = ([name.lower().removesuffix("_joint") for name in names] for names in (joint_names(model), header))
    by_name = bool(set(ours) & set(theirs))
    if by_name:
        if missing := [name for name in ours if name not in theirs]:
            raise Unusable(f"names its joints, and has no {missing[0]}. Is it for another robot?")
        columns = [*(at for at, name in enumerate(theirs) if name not in ours), *map(theirs.index, ours)]
        rows, theirs = rows[:, columns], [theirs[at] for at in columns]
    letters = "".join(name[-1:] for name in theirs[:7])
    if set(letters) == set("wxyz") and letters[:3] != "xyz":
        raise Unusable(f"begins with {', '.join(theirs[:7])}. Put the position first, as x, y, z.")
    layout = f"a table, with the joints {'matched by name' if by_name else 'in the order of the model'}"
    return Found(rows, fps, layout, orders=(letters[3:],) if set(letters[3:]) == set("wxyz") else ORDERS)


def _bones_seed(columns: dict[str, Floats], model: mujoco.MjModel) -> Found:
    """It has centimetres and degrees. The root turns about the world's x, then its y, and then its z."""
    needed = [*_BONES_SEED, *(f"{joint}_dof" for joint in joint_names(model))]
    if missing := [name for name in needed if name not in columns]:
        raise Unusable(f"has BONES-SEED's layout, but no {missing[0]}. Is it for another robot?")
    rows = np.column_stack([columns[name] for name in needed])
    quats = np.zeros((len(rows), 4))
    for quat, angles in zip(quats, np.radians(rows[:, 3:6]), strict=True):
        mujoco.mju_euler2Quat(quat, angles, "XYZ")
    return Found(np.hstack((rows[:, :3] / 100, quats, np.radians(rows[:, 6:]))), None, "BONES-SEED's table")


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
        return Found(np.hstack((position, quat, angles)), fps, "NPZ with a root and no bodies, as GMR's", orders=ORDERS)

    names = arrays.get("body_names")
    count = len(names) if names else np.atleast_3d(arrays["body_pos_w"]).shape[1]
    positions = _shaped(arrays, "body_pos_w", (len(angles), count, 3))
    quats = _shaped(arrays, "body_quat_w", (len(angles), count, 4))
    fit = best_fit(model, Stored(angles, positions, quats, names), is_ordered="joint_names" in arrays)
    qpos = np.hstack((positions[:, fit.base], w_first(quats[:, fit.base], fit.quaternion), angles[:, fit.order]))
    twists = [arrays.get(name, np.empty(0)) for name in ("body_lin_vel_w", "body_ang_vel_w")]
    twist = (
        np.hstack([part[:, fit.base] for part in twists]) if {t.shape for t in twists} == {positions.shape} else None
    )
    return Found(qpos, fps, f"NPZ with {count} bodies, and the joints {fit.description}", twist)


def _arrays(path: Path) -> dict[str, Any]:
    try:
        refuse_a_large_archive(path)
        with np.load(path, allow_pickle=False) as file:
            found = {ours: file[name] for ours, others in _ALIASES.items() for name in (*others, ours) if name in file}
        return {
            name: array.astype(str).ravel().tolist() if name.endswith("_names") else array.astype(np.float64)
            for name, array in found.items()
        }
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise Unusable(
            f"cannot be read ({error}). It must be an NPZ file of plain arrays, or a table such as CSV."
        ) from None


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
