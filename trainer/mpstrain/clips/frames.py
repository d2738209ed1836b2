"""Computes from a motion where each body is and how it moves.

A file's own bodies and velocities are never used, because in many published clips they contradict the poses.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from mpstrain.clips.motion import Floats, Motion


class Frames(NamedTuple):
    """Frames lie along the first axis, and bodies along the second. All but qpos and qvel are in the world's frame."""

    qpos: Floats
    qvel: Floats
    position: Floats
    quat: Floats
    # This is the velocity of each body's centre of mass.
    velocity: Floats
    spin: Floats


def compute_frames(motion: Motion, model: mujoco.MjModel, bodies: Sequence[int], fps: float) -> Frames:
    motion, data, ids = motion.resampled(fps), mujoco.MjData(model), np.array(bodies)
    qvel, base = motion.velocities(model), model.jnt_bodyid[0]
    position, quat, twist, lever = (np.zeros((len(qvel), len(ids), width)) for width in (3, 4, 6, 3))
    for frame in range(len(qvel)):
        data.qpos, data.qvel = motion.qpos[frame], qvel[frame]
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_comVel):
            stage(model, data)
        position[frame], quat[frame], twist[frame] = data.xpos[ids], data.xquat[ids], data.cvel[ids]
        # MuJoCo gives each velocity at the whole robot's centre of mass.
        lever[frame] = data.xipos[ids] - data.subtree_com[base]
    spin = twist[..., :3]
    return Frames(motion.qpos, qvel, position, quat, twist[..., 3:] + np.cross(spin, lever), spin)
