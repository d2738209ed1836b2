"""Looks for what is wrong with a motion that can be read. Each finding goes on from the words "the clip PATH"."""

import mujoco
import numpy as np

from mpstrain.clips.motion import Floats, Motion, joint_names, sample_frames

_FRAMES_CHECKED = 300
# These are in metres, radians and seconds.
_MAX_DEPTH, _MAX_CLEARANCE, _MAX_OVERREACH, _MAX_JOINT_SPEED, _MAX_BASE_SPEED = 0.08, 0.1, 0.1, 50.0, 15.0


def warnings(motion: Motion, model: mujoco.MjModel) -> list[str]:
    found = (_floor(motion, model), _upside_down(motion), _limits(motion, model), _jumps(motion, model))
    return [warning for warning in found if warning]


def stored_velocities(motion: Motion, model: mujoco.MjModel, base_twist: Floats | None) -> list[str]:
    if base_twist is None:
        return []
    qvel = motion.velocities(model)
    for quat, row in zip(motion.qpos[:, 3:7], qvel, strict=True):
        mujoco.mju_rotVecQuat(row[3:6], row[3:6].copy(), quat)
    # The file may give the velocity of the base's centre of mass, which lies a little off its origin.
    allowed = 0.05 + 0.25 * np.linalg.norm(qvel[:, :6], axis=1).mean()
    if np.linalg.norm(base_twist - qvel[:, :6], axis=1).mean() <= allowed:
        return []
    return ["has velocities that contradict its poses. They are not used: mpstrain computes its own."]


def _floor(motion: Motion, model: mujoco.MjModel) -> str | None:
    data, frames = mujoco.MjData(model), sample_frames(len(motion.qpos), _FRAMES_CHECKED)
    floor = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE)[0]
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[np.concatenate((model.pair_geom1, model.pair_geom2))] = True
    parts, heights = np.flatnonzero(collides & (model.body_weldid[model.geom_bodyid] != 0)), []
    for frame in frames:
        data.qpos = motion.qpos[frame]
        mujoco.mj_kinematics(model, data)
        heights.append(min(mujoco.mj_geomDistance(model, data, floor, part, 1000, None) for part in parts))
    lowest, when = min(heights), frames[np.argmin(heights)] / motion.fps
    if lowest < -_MAX_DEPTH:
        return f"lies {-100 * lowest:.0f} cm in the floor at {when:.1f} s, where no robot can follow. Raise it."
    if lowest > _MAX_CLEARANCE:
        return f"never comes within {100 * lowest:.0f} cm of the floor. Lower it, or check that it is in metres."
    return None


def _upside_down(motion: Motion) -> str | None:
    x, y = motion.qpos[:, 4:6].T
    if (x**2 + y**2 > 0.75).mean() > 0.9:
        return "is upside down throughout. Check the order of its quaternion's numbers."
    return None


def _limits(motion: Motion, model: mujoco.MjModel) -> str | None:
    angles, (low, high) = motion.qpos[:, 7:], model.jnt_range[1:].T
    overreach = (np.maximum(low - angles, angles - high) * model.jnt_limited[1:]).max(axis=0)
    if overreach.max() > _MAX_OVERREACH:
        return (
            f"takes {joint_names(model)[overreach.argmax()]} {overreach.max():.2f} rad past its limit. "
            "Check that it is in radians, and the order of its joints."
        )
    return None


def _jumps(motion: Motion, model: mujoco.MjModel) -> str | None:
    speeds = np.abs(np.diff(motion.qpos, axis=0)) * motion.fps
    excess = np.column_stack((speeds[:, :3].max(axis=1) / _MAX_BASE_SPEED, speeds[:, 7:] / _MAX_JOINT_SPEED))
    if excess.max() > 1:
        frame, column = divmod(int(excess.argmax()), excess.shape[1])
        part = ["the root", *joint_names(model)][column]
        return f"has a jump of {part} at {frame / motion.fps:.1f} s. Cut it there, or check its frame rate."
    return None
