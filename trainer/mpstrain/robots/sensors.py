"""Adds to a robot's model the sensors that its task's terms read, and no others, since each costs time."""

import mujoco

from mpstrain.robots.model import RobotModel
from mpstrain.robots.model_files import compile_spec
from mpstrain.robots.robot import refusal

# The terms are tried on this many numbers, before there are sensors.
MAX_WIDTH = 2048
_FIELD, _NET_FORCE = mujoco.mjtConDataField, 3


class Sensors:
    """The first numbers count contacts with the ground: all of them, each foot's, and then each hand's."""

    def __init__(self, robot_model: RobotModel) -> None:
        self._robot_model = robot_model
        self._counted = [robot_model.base, *(foot.sole for foot in robot_model.feet)]
        self._counted += map(robot_model.body, robot_model.robot.hands)
        self.counts = len(self._counted)
        self._columns: dict[tuple[str, ...] | None, slice] = {}
        self._is_installed = False

    def torques(self) -> slice:
        return self._reserve(None, len(self._robot_model.joints))

    def forces(self, names: tuple[str, ...]) -> slice:
        return self._reserve(names, 3 * len(names))

    def install(self) -> None:
        robot_model = self._robot_model
        for body in self._counted:
            self._add_contact_sensor(mujoco.mjtObj.mjOBJ_XBODY, body, _FIELD.mjCONDATA_FOUND, 0)
        soles = {name: foot.sole for name, foot in zip(robot_model.robot.feet, robot_model.feet, strict=True)}
        for names in self._columns:
            for joint in robot_model.joints if names is None else ():
                robot_model.spec.add_sensor(
                    type=mujoco.mjtSensor.mjSENS_ACTUATORFRC, objtype=mujoco.mjtObj.mjOBJ_ACTUATOR, objname=joint
                )
            for name in names or ():
                kind = mujoco.mjtObj.mjOBJ_XBODY if name in soles else mujoco.mjtObj.mjOBJ_BODY
                body = soles[name] if name in soles else robot_model.body(name)
                self._add_contact_sensor(kind, body, _FIELD.mjCONDATA_FORCE, _NET_FORCE)
        robot_model.model, self._is_installed = compile_spec(robot_model.spec), True

    def _reserve(self, key: tuple[str, ...] | None, width: int) -> slice:
        if key not in self._columns:
            if self._is_installed:
                raise refusal("a term reads a torque or a force only at some of its calls. Make it read them at each.")
            start = max((columns.stop for columns in self._columns.values()), default=self.counts)
            self._columns[key] = slice(start, start + width)
        return self._columns[key]

    def _add_contact_sensor(self, kind: mujoco.mjtObj, body: int, field: mujoco.mjtConDataField, reduce: int) -> None:
        self._robot_model.spec.add_sensor(
            type=mujoco.mjtSensor.mjSENS_CONTACT,
            objtype=kind,
            objname=self._robot_model.model.body(body).name,
            reftype=mujoco.mjtObj.mjOBJ_BODY,
            refname="world",
            # The last number asks for one slot.
            intprm=(1 << field.value, reduce, 1),
        )
