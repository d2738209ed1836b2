"""A motion is all that is taken from a clip: the root's pose, the joint angles and the frame rate."""

from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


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
