"""Works out which of a clip's columns is the base, and in which order its joints stand.

Many files name nothing, and mjlab's and Isaac Lab's have the same shapes. Only the right order of joints puts the
model's bodies where the file has its own.
"""

from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

from mpstrain.clips.motion import Floats, Unusable, sample_frames

# A clip's bodies may lie this many metres from where its joint angles put the model's.
_MAX_MISFIT = 0.05
_FRAMES_COMPARED = 15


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
