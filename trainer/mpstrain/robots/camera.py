"""Draws a robot, and can mark its feet and the way that it faces."""

import mujoco
import numpy as np
from numpy.typing import NDArray

from mpstrain.robots.model import RobotModel

_FOOT_COLOUR, _FORWARD_COLOUR = (1, 0.8, 0, 0.8), (1, 0.1, 0.1, 1)


class Camera:
    def __init__(self, robot_model: RobotModel) -> None:
        self._model, self._robot_model = robot_model.visible_model(), robot_model
        self._data = mujoco.MjData(self._model)
        self._model.vis.global_.offwidth, self._model.vis.global_.offheight = 640, 480
        self._renderer = mujoco.Renderer(self._model, 480, 640)

    def draw(self, qpos: NDArray[np.floating], *, azimuth: float = 135, marked: bool = False) -> NDArray[np.uint8]:
        self._data.qpos = qpos
        mujoco.mj_forward(self._model, self._data)
        robot_model, view = self._robot_model, mujoco.MjvCamera()
        height, middle = robot_model.height, self._place(robot_model.base, robot_model.center)
        # The camera keeps its height as the robot bobs, unless the robot leaves the picture.
        view.lookat = *middle[:2], np.clip(0.9 * height, middle[2] - height / 2, middle[2] + height)
        view.distance, view.azimuth, view.elevation = distance_for(robot_model), azimuth, -15
        self._renderer.update_scene(self._data, view)
        if marked:
            for foot in robot_model.feet:
                self._mark(mujoco.mjtGeom.mjGEOM_SPHERE, self._place(foot.body, foot.offset), _FOOT_COLOUR)
            reach = max(foot.stance[0] for foot in robot_model.feet) + height
            tip = self._place(robot_model.base, robot_model.center + reach * robot_model.axes[0])
            arrow = self._mark(mujoco.mjtGeom.mjGEOM_ARROW, middle, _FORWARD_COLOUR)
            # MuJoCo draws an arrow half as long as it is told to.
            mujoco.mjv_connector(arrow, mujoco.mjtGeom.mjGEOM_ARROW, height / 25, middle, 2 * tip - middle)
        picture: NDArray[np.uint8] = self._renderer.render()
        return picture

    def close(self) -> None:
        self._renderer.close()

    def _place(self, body: int, offset: NDArray[np.float64]) -> NDArray[np.float64]:
        place: NDArray[np.float64] = self._data.xpos[body] + self._data.xmat[body].reshape(3, 3) @ offset
        return place

    def _mark(self, kind: mujoco.mjtGeom, place: NDArray[np.float64], colour: tuple[float, ...]) -> mujoco.MjvGeom:
        scene, size = self._renderer.scene, np.full(3, self._robot_model.height / 9)
        scene.ngeom += 1
        mark = scene.geoms[scene.ngeom - 1]
        mujoco.mjv_initGeom(mark, kind, size, place, np.eye(3).ravel(), np.array(colour, np.float32))
        return mark


def distance_for(robot_model: RobotModel) -> float:
    return 0.6 + 2.5 * robot_model.height
