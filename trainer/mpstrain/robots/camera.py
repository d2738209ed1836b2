"""Draws a robot in a given pose, from a camera that follows it."""

import mujoco
import numpy as np
from numpy.typing import NDArray

from mpstrain.robots.rig import Rig


class Camera:
    def __init__(self, rig: Rig) -> None:
        self._model, self._rig = rig.visible_model(), rig
        self._data = mujoco.MjData(self._model)
        self._renderer = mujoco.Renderer(self._model, 480, 640)

    def draw(self, qpos: NDArray[np.floating]) -> NDArray[np.uint8]:
        self._data.qpos = qpos
        mujoco.mj_forward(self._model, self._data)
        height, view = self._rig.standing_height, mujoco.MjvCamera()
        # The camera keeps its height as the robot bobs, unless the robot leaves the picture.
        view.lookat = *qpos[:2], np.clip(0.9 * height, qpos[2] - height / 2, qpos[2] + height)
        view.distance, view.azimuth, view.elevation = 0.6 + 2.5 * height, 135, -15
        self._renderer.update_scene(self._data, view)
        picture: NDArray[np.uint8] = self._renderer.render()
        return picture

    def close(self) -> None:
        self._renderer.close()
