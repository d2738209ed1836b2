"""Turns a robot's model file into the scene that is simulated and drawn, with the facts that a task reads from it.

A floor and the motors are added here, in memory.
"""

import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

from mpstrain.config.task_options import MODEL_COPY
from mpstrain.env import Keep, Mirror, keep_nothing
from mpstrain.robots import ground
from mpstrain.robots.model_files import pack_model, unpack_model
from mpstrain.robots.robot import CONTROL_HZ, SUBSTEPS, Motor, Published, Robot, first_match, refusal

log = logging.getLogger(__name__)

Floats = NDArray[np.float64]

_OLDEST_MUJOCO = (4, 2)


class Foot(NamedTuple):
    body: int
    # This is the foot's place in its body's frame.
    offset: Floats
    # This is its place beside the base, in the standing pose.
    stance: Floats
    # This is 1 on the left and -1 on the right. A compiled step cannot take a number out of a NumPy array.
    side: float
    # This is its height when the robot stands.
    rest_height: float


class RobotModel:
    def __init__(
        self, robot: Robot, model_file: str | None = None, rough_height: float | None = None, keep: Keep = keep_nothing
    ) -> None:
        _refuse_an_old_mujoco()
        self.robot, self.model_file, self._rough_height = robot, model_file, rough_height
        source = model_file or robot.model_file
        origin = source.in_mjlab if isinstance(source, Published) else Path(source)
        self._packed = keep(MODEL_COPY, [origin], lambda: pack_model(source))
        self.sha256 = hashlib.sha256(self._packed).hexdigest()
        self._spec = build_spec(self._packed, robot, model_file)
        flat = compile_spec(self._spec)
        self.base = int(flat.jnt_bodyid[0])
        self.joints = [flat.joint(index).name for index in range(1, flat.njnt)]
        self.motors = [motor_of(robot, joint) for joint in self.joints]
        self.standing_pose = [first_match(robot.standing_pose, joint, 0.0) for joint in self.joints]
        sunk = mujoco.MjData(flat)
        sunk.qpos = 0, 0, 0, 1, 0, 0, 0, *self.standing_pose
        mujoco.mj_forward(flat, sunk)
        touching_height = max(self._depth_of_foot(flat, sunk, name) for name in robot.feet)
        self.standing_height = touching_height if robot.standing_height is None else robot.standing_height
        self.feet = [self._foot(flat, sunk, name, touching_height) for name in robot.feet]
        self.joint_mirror = self._mirror_joints(sunk.xaxis[1:], flat.jnt_type[1:]) if robot.mirror else None
        self.foot_mirror = Mirror(self._twins(robot.feet), [1.0] * len(robot.feet)) if robot.mirror else None

        if not self._shape_ground(self._spec, flat) and len(obstacles := ground.fixtures(flat)):
            log.warning(
                "the model holds fixed geoms that the robot can run into, %d in all, so its floor is not flat. "
                "If they are not meant, use the robot's own file and not a scene.",
                len(obstacles),
            )
        self.model = compile_spec(self._spec)
        self.height_map = ground.height_map(self.model)

    def body(self, name: str) -> int:
        if (found := mujoco.mj_name2id(self.model, mujoco.mjtObj.mjOBJ_BODY, name)) < 0:
            raise refusal(f"the model of {self.robot.name} has no body {name}. It has {_bodies(self.model)}.")
        return int(found)

    def joints_matching(self, pattern: str) -> list[int]:
        try:
            found = [index for index, name in enumerate(self.joints) if re.search(pattern, name)]
        except re.error as error:
            raise refusal(f"{pattern!r:.80} is no regular expression: {error}. Write it as in knee|ankle.") from None
        if not found:
            raise refusal(f"no joint matches {pattern!r:.80}. The joints are {', '.join(self.joints)}.")
        return found

    def add_contact_sensors(self) -> None:
        """Makes the model count its contacts with the ground: all of them, each foot's, and then each hand's."""
        bodies = [*(foot.body for foot in self.feet), *map(self.body, self.robot.hands)]
        count_ground_contacts(self._spec, self.model.body(self.base).name, [self.model.body(b).name for b in bodies])
        self.model = compile_spec(self._spec)

    def visible_model(self) -> mujoco.MjModel:
        spec = build_spec(self._packed, self.robot, self.model_file, visible=True)
        self._shape_ground(spec, compile_spec(spec))
        return compile_spec(spec)

    def _shape_ground(self, spec: mujoco.MjSpec, flat: mujoco.MjModel) -> bool:
        """Returns whether the model brings its own ground."""
        has_own = ground.lower_floor_beneath_own_ground(spec, flat)
        if self._rough_height is not None:
            if has_own:
                raise refusal("the model brings its own ground, so env.terrain=rough would lie beneath it. Use flat.")
            ground.roughen(spec, self._rough_height)
        return has_own

    def _locate(self, model: mujoco.MjModel, foot: str) -> tuple[int, Floats]:
        if (site := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SITE, foot)) >= 0:
            return int(model.site_bodyid[site]), model.site_pos[site].copy()
        if (body := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, foot)) >= 0:
            return int(body), np.zeros(3)
        raise refusal(f"the model of {self.robot.name} has no site or body {foot}. Its bodies are {_bodies(model)}.")

    def _depth_of_foot(self, model: mujoco.MjModel, sunk: mujoco.MjData, foot: str) -> float:
        """Returns how far the foot reaches into the floor while the base is level with it."""
        pairs, body = sunk.contact.geom, self._locate(model, foot)[0]
        of_foot = (model.body_weldid[model.geom_bodyid[pairs]] == model.body_weldid[body]).any(axis=1)
        depths = -sunk.contact.dist[of_foot & (pairs == model.geom(ground.FLOOR).id).any(axis=1)]
        if not len(depths):
            raise refusal(
                f"the foot {foot} cannot touch the floor, so the robot would fall through it. Give the foot a geom "
                "whose contype or conaffinity is 1, or use the scene file that pairs the feet with a floor."
            )
        return float(depths.max())

    def _foot(self, model: mujoco.MjModel, sunk: mujoco.MjData, name: str, touching_height: float) -> Foot:
        body, offset = self._locate(model, name)
        stance = sunk.xpos[body] + sunk.xmat[body].reshape(3, 3) @ offset
        return Foot(
            body, offset, stance, float(np.copysign(1, stance[1])), round(float(stance[2]) + touching_height, 3)
        )

    def _mirror_joints(self, axes: Floats, kinds: NDArray[np.int32]) -> Mirror:
        # A mirror in the plane y = 0 turns a direction's y around, and an axis of rotation's x and z.
        mirrored = axes * np.where(kinds[:, None] == mujoco.mjtJoint.mjJNT_HINGE, [-1, 1, -1], [1, -1, 1])
        twins = self._twins(self.joints)
        signs = (mirrored * axes[twins]).sum(axis=1)
        pose = np.array(self.standing_pose)
        if (wrong := np.flatnonzero((np.abs(signs) < 0.99) | ~np.isclose(np.sign(signs) * pose[twins], pose))).size:
            raise refusal(
                f"the joint {self.joints[wrong[0]]} does not mirror {self.joints[twins[wrong[0]]]} "
                "in its axis or its standing pose. Mend the robot's `standing_pose` or `mirror`, or set that to None."
            )
        return Mirror(twins, np.sign(signs))

    def _twins(self, names: Sequence[str]) -> list[int]:
        """Returns where each name's twin stands. A name with no twin, such as a waist's, is its own."""
        assert self.robot.mirror
        one, other = self.robot.mirror
        twins = [
            next((names.index(twin) for twin in _swapped(name, one, other) if twin in names), index)
            for index, name in enumerate(names)
        ]
        if twins == list(range(len(names))) and len(names) > 1:
            raise refusal(
                f"the words {self.robot.mirror} pair up none of {', '.join(names)}. Mend the robot's `mirror`."
            )
        return twins


def _swapped(name: str, one: str, other: str) -> list[str]:
    """Returns the name with one of the two words swapped, for each place where it has one."""
    return [
        name[:at] + new + name[at + len(old) :]
        for at in range(len(name))
        for old, new in ((one, other), (other, one))
        if name.startswith(old, at)
    ]


def _bodies(model: mujoco.MjModel) -> str:
    return ", ".join(model.body(index).name for index in range(1, model.nbody))


def _refuse_an_old_mujoco() -> None:
    if tuple(map(int, mujoco.__version__.split(".")[:2])) < _OLDEST_MUJOCO:
        raise refusal(
            f"the built-in robots need MuJoCo 4.2 or newer, and this is {mujoco.__version__}. mjlab pins an older one: "
            "train its tasks here with --task mjlab:ID, and install mpstrain without it for these."
        )


def build_spec(packed: bytes, robot: Robot, model_file: str | None, *, visible: bool = False) -> mujoco.MjSpec:
    """Returns the robot on a flat floor, among whatever else its file holds. Only a visible one has its meshes."""
    spec = unpack_model(packed)
    for element in (*spec.sensors, *spec.actuators, *spec.keys):
        spec.delete(element)
    if not visible:
        _drop_meshes(spec)
    spec.option.timestep = 1 / (CONTROL_HZ * SUBSTEPS)
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.option.iterations, spec.option.ls_iterations = 10, 20
    name = f"the model {model_file}" if model_file else f"the model of {robot.name}"
    base = _base(spec, name)
    for joint in _keep_joints(spec, robot.joints, name):
        _add_motor(spec, joint, motor_of(robot, joint.name))
    ground.lay_floor(spec, base, visible=visible)
    return spec


def compile_spec(spec: mujoco.MjSpec) -> mujoco.MjModel:
    try:
        return spec.compile()
    except ValueError as error:
        raise refusal(f"the robot's model does not compile: {error}") from None


def motor_of(robot: Robot, joint: str) -> Motor:
    motor: Motor | None = first_match(robot.motors, joint, None)
    if motor is None:
        raise refusal(
            f"the robot {robot.name} has no motor for the joint {joint}. Add one to its `motors`, "
            "or list its `joints` without this one, which welds it."
        )
    return motor


def count_ground_contacts(spec: mujoco.MjSpec, base: str, bodies: Sequence[str]) -> None:
    """Adds sensors that count contacts with the ground: those of the whole robot, and then those of each body."""
    for kind, name in ((mujoco.mjtObj.mjOBJ_XBODY, base), *((mujoco.mjtObj.mjOBJ_BODY, body) for body in bodies)):
        spec.add_sensor(
            type=mujoco.mjtSensor.mjSENS_CONTACT,
            objtype=kind,
            objname=name,
            reftype=mujoco.mjtObj.mjOBJ_BODY,
            refname="world",
            # This asks for the field "found", with no reduction and one slot.
            intprm=(1 << mujoco.mjtConDataField.mjCONDATA_FOUND.value, 0, 1),
        )


def _base(spec: mujoco.MjSpec, name: str) -> mujoco.MjsBody:
    free = [joint.parent for joint in spec.joints if joint.type == mujoco.mjtJoint.mjJNT_FREE]
    if not free:
        raise refusal(f"{name} has no free joint, so the robot cannot move. Add <freejoint/> to its first body.")
    if len(free) > 1:
        raise refusal(f"{name} has a second free joint, in the body {free[1].name}. Remove that joint or its body.")
    return free[0]


def _keep_joints(spec: mujoco.MjSpec, wanted: Sequence[str] | None, name: str) -> list[mujoco.MjsJoint]:
    joints = [joint for joint in spec.joints if joint.type != mujoco.mjtJoint.mjJNT_FREE]
    if wanted is not None:
        found = [joint.name for joint in joints if joint.name in wanted]
        if missing := [joint for joint in wanted if joint not in found]:
            raise refusal(f"{name} lacks the joint {missing[0]}. Is it another robot's?")
        for ours, theirs in zip(wanted, found, strict=True):
            if ours != theirs:
                raise refusal(f"{name} has the joint {theirs} where {ours} belongs. Reorder its bodies.")
        _weld(spec, [joint for joint in joints if joint.name not in wanted], name)
        joints = [spec.joint(joint) for joint in wanted]
    for joint in joints:
        if not joint.name or joint.type == mujoco.mjtJoint.mjJNT_BALL:
            raise refusal(f"{name} has a ball joint or a nameless one in the body {joint.parent.name}. Change that.")
    return joints


def _weld(spec: mujoco.MjSpec, joints: list[mujoco.MjsJoint], name: str) -> None:
    names = [joint.name for joint in joints]
    if names:
        log.warning("%s has joints that the task does not move, so they are welded: %s.", name, ", ".join(names))
    for coupling in list(spec.equalities):
        if coupling.type == mujoco.mjtEq.mjEQ_JOINT and {coupling.name1, coupling.name2} & set(names):
            spec.delete(coupling)
    for joint in joints:
        spec.delete(joint)


def _drop_meshes(spec: mujoco.MjSpec) -> None:
    """Drops the meshes that are only for show, because loading them takes most of the start-up."""
    paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}
    for geom in list(spec.geoms):
        gives_mass = geom.density and not geom.parent.explicitinertial
        if geom.meshname and not (geom.contype or geom.conaffinity or gives_mass or geom.name in paired):
            spec.delete(geom)
    used = {geom.meshname for geom in spec.geoms}
    for mesh in list(spec.meshes):
        if (mesh.name or Path(mesh.file).stem) not in used:
            spec.delete(mesh)


def _add_motor(spec: mujoco.MjSpec, joint: mujoco.MjsJoint, motor: Motor) -> None:
    if motor.armature is not None:
        joint.armature = motor.armature
    actuator = spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    actuator.set_to_position(kp=motor.kp, kv=motor.kv)
    actuator.forcerange = -motor.torque, motor.torque


class Camera:
    def __init__(self, robot_model: RobotModel) -> None:
        self._model, self._rig = robot_model.visible_model(), robot_model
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
