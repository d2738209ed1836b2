"""Turns a robot's model file into the scene that is simulated and drawn, with the facts that a task reads from it.

A floor and the motors are added here, in memory.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import mujoco
import numpy as np

from mpstrain.config.task_options import MODEL_COPY, RIDGES, RobotOptions, VelocityOptions
from mpstrain.env import Keep, Mirror, keep_nothing
from mpstrain.robots import ground, joints, stance, terrain
from mpstrain.robots.model_files import compile_spec, drop_meshes_for_show, pack_model, unpack_model
from mpstrain.robots.robot import CONTROL_HZ, SUBSTEPS, Motor, Published, Robot, finds, first_match, refusal
from mpstrain.robots.stance import Floats, Foot

_OLDEST_MUJOCO = (4, 2)
# This far up, a robot touches nothing but itself.
_HIGH_UP = 1000


class RobotModel:
    def __init__(self, robot: Robot, options: RobotOptions | None = None, keep: Keep = keep_nothing) -> None:
        _refuse_an_old_mujoco()
        self.robot, self._options = robot, options or RobotOptions()
        self.is_checked = self._options.check_robot
        self.source = self._options.model_file or robot.model_file
        origin = self.source.in_mjlab if isinstance(self.source, Published) else Path(self.source)
        self._packed = keep(MODEL_COPY, [origin], lambda: pack_model(self.source))
        self.sha256 = hashlib.sha256(self._packed).hexdigest()
        self._about = f"the model {self.source}" if self._options.model_file else f"the model of {robot.name}"

        self.spec = self._read(visible=False)
        as_filed = compile_spec(self.spec)
        self.joint_ranges = {
            joint.name: joint.range.tolist() if joint.limited[0] else [-np.inf, np.inf]
            for joint in map(as_filed.joint, range(as_filed.njnt))
        }
        self.sorted_joints = joints.sort_joints(as_filed, robot, self._about, weld_at_rest=not self.is_checked)
        self.joints = self.sorted_joints.driven
        self.motors = [_motor_of(robot, joint) for joint in self.joints]
        for at in self.joints_matching(self._options.stiff_joints) if self._options.stiff_joints else ():
            motor, factor = self.motors[at], self._options.stiffness
            # With the root, the joint is damped as well as before.
            self.motors[at] = replace(motor, kp=motor.kp * factor, kv=motor.kv * factor**0.5)
        self.standing_pose = [first_match(robot.standing_pose, joint, 0.0) for joint in self.joints]
        self._equip(self.spec, visible=False)
        # This is the robot alone on a level floor, whatever it is trained on.
        self.flat = compile_spec(self.spec)
        self._measure(self.flat)
        # Parts that overlap both as the file has them and as the robot stands were never meant to collide.
        always = self.overlaps(self.flat.qpos0).keys() & self.overlaps(self.standing_qpos).keys()
        self.excluded_pairs = sorted(always) if self.is_checked else []
        if self.excluded_pairs:
            exclude(self.spec, self.excluded_pairs)
            self.flat = compile_spec(self.spec)

        self.has_own_ground = self._shape_ground(self.spec, self.flat)
        self.model = compile_spec(self.spec)
        has_ridges = isinstance(self._options, VelocityOptions) and self._options.terrain in RIDGES
        self.height_map = ground.height_map(self.model, along_x_only=has_ridges)

    def body(self, name: str) -> int:
        if (found := mujoco.mj_name2id(self.model, mujoco.mjtObj.mjOBJ_BODY, name)) < 0:
            raise refusal(f"the model of {self.robot.name} has no body {name}. It has {stance.body_names(self.model)}.")
        return int(found)

    def joints_matching(self, pattern: str) -> list[int]:
        if not (found := [index for index, name in enumerate(self.joints) if finds(pattern, name)]):
            raise refusal(f"no joint matches {pattern!r:.80}. The joints are {', '.join(self.joints)}.")
        return found

    def leg_joints(self) -> list[int]:
        """Returns the driven joints that move some of the feet, and not all."""
        moving = [joints.tied_to(self.flat, joints.joints_above(self.flat, foot.sole)) for foot in self.feet]
        legs = set.union(*moving) - (set.intersection(*moving) if len(moving) > 1 else set())
        return [index for index, joint in enumerate(self.joint_ids) if joint in legs]

    def standing(self, model: mujoco.MjModel | None = None) -> mujoco.MjData:
        """Returns the robot in its pose, facing along x, with its feet just on a level floor."""
        model = model or self.flat
        data = mujoco.MjData(model)
        data.qpos, data.ctrl = self.standing_qpos, self.standing_pose
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        return data

    def overlaps(self, qpos: Floats) -> dict[tuple[str, str], float]:
        """Returns the pairs of the robot's bodies that touch in this pose, and how deep they overlap."""
        model, data = self.flat, mujoco.MjData(self.flat)
        data.qpos = 0, 0, _HIGH_UP, *qpos[3:]
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        contacts = data.contact
        deepest_last = sorted(zip(-contacts.dist, model.geom_bodyid[contacts.geom].tolist(), strict=True))
        return {(model.body(one).name, model.body(other).name): float(depth) for depth, (one, other) in deepest_last}

    def visible_model(self) -> mujoco.MjModel:
        spec = self._read(visible=True)
        self._equip(spec, visible=True)
        self._shape_ground(spec, compile_spec(spec))
        return compile_spec(spec)

    def _read(self, *, visible: bool) -> mujoco.MjSpec:
        spec = unpack_model(self._packed)
        for element in (*spec.sensors, *spec.actuators):
            spec.delete(element)
        for key in spec.keys:
            key.ctrl = key.act = []
        if not visible:
            drop_meshes_for_show(spec)
        joints.name_all(spec)
        free = [joint.parent for joint in spec.joints if joint.type == mujoco.mjtJoint.mjJNT_FREE]
        if not free:
            raise refusal(
                f"{self._about} has no free joint, so the robot cannot move. Add <freejoint/> to its first body."
            )
        if len(free) > 1:
            raise refusal(
                f"{self._about} has a second free joint, in the body {free[1].name}. Remove that joint or its body."
            )
        return spec

    def _equip(self, spec: mujoco.MjSpec, *, visible: bool) -> None:
        """Puts the robot on a flat floor with its motors, among whatever else its file holds."""
        for key in list(spec.keys):
            spec.delete(key)
        spec.option.timestep = 1 / (CONTROL_HZ * SUBSTEPS)
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        spec.option.iterations, spec.option.ls_iterations = 10, 20
        joints.weld(spec, self.sorted_joints.welded)
        for name, motor in zip(self.joints, self.motors, strict=True):
            actuator = _add_motor(spec, spec.joint(name), motor)
            if self.is_checked:
                _drop_the_files_limits(spec.joint(name), actuator)
        if self.is_checked:
            ground.yield_to_priorities(spec)
        ground.lay_floor(spec, visible=visible, self_friction=self._options.self_friction)
        if self.is_checked:
            ground.meet_every_geom(spec)

    def _measure(self, flat: mujoco.MjModel) -> None:
        robot, data, quat = self.robot, mujoco.MjData(flat), np.zeros(4)
        self.base, self.joint_ids = int(flat.jnt_bodyid[0]), [flat.joint(name).id for name in self.joints]
        self.axes = stance.base_axes(flat, robot) if self.is_checked else np.eye(3)
        mujoco.mju_mat2Quat(quat, self.axes.ravel())
        data.qpos = 0, 0, 0, *quat, *joints.settled(flat, self.joint_ids, self.standing_pose)
        mujoco.mj_kinematics(flat, data)
        if isinstance(robot.feet, str) or not robot.feet:
            raise refusal(f"the robot {robot.name} needs a list of `feet`. Its bodies are {stance.body_names(flat)}.")
        located, height_of = [stance.locate(flat, robot, name) for name in robot.feet], stance.heights(flat, data)
        lift = -min(height_of[geom] for *_, sole in located for geom in stance.geoms_of(flat, sole))
        middle = stance.middle(flat, data, -lift) if self.is_checked else np.zeros(3)
        self.standing_qpos = np.array([-middle[0], -middle[1], lift, *data.qpos[3:]])
        # The first is the height of the base's origin at a start, and the second that of its middle as it stands.
        self.standing_height = lift if robot.standing_height is None else robot.standing_height
        self.height = float(lift + middle[2])
        # This is the middle's place in the base's frame.
        self.center: Floats = middle @ self.axes
        self.feet = []
        for body, offset, sole in located:
            if self.is_checked:
                offset = stance.point_of_foot(flat, data, body, offset, sole, self.height)
            place = data.xpos[body] + data.xmat[body].reshape(3, 3) @ offset - middle
            side, rest_height = float(np.copysign(1, place[1])), round(float(place[2]) + self.height, 3)
            self.feet.append(Foot(body, offset, place, side, rest_height, sole))

    def _shape_ground(self, spec: mujoco.MjSpec, flat: mujoco.MjModel) -> bool:
        """Returns whether the model brings its own ground."""
        has_own, options = ground.lower_floor_beneath_own_ground(spec, flat), self._options
        if isinstance(options, VelocityOptions) and options.terrain != "flat":
            if has_own:
                raise refusal(
                    f"the model brings its own ground, so env.terrain={options.terrain} would lie beneath it. Use flat."
                )
            terrain.build(spec, options)
        return has_own

    @cached_property
    def foot_mirror(self) -> Mirror | None:
        return Mirror(self._twins(self.robot.feet), [1.0] * len(self.feet)) if self.robot.mirror else None

    @cached_property
    def joint_mirror(self) -> Mirror | None:
        if not self.robot.mirror:
            return None
        axes, kinds = self.standing().xaxis[self.joint_ids], self.flat.jnt_type[self.joint_ids]
        # A mirror in the plane y = 0 turns a direction's y around, and an axis of rotation's x and z.
        mirrored = axes * np.where(kinds[:, None] == mujoco.mjtJoint.mjJNT_HINGE, [-1, 1, -1], [1, -1, 1])
        twins = self._twins(self.joints)
        signs = (mirrored * axes[twins]).sum(axis=1)
        pose = np.array(self.standing_pose)
        if (wrong := np.flatnonzero((np.abs(signs) < 0.99) | ~np.isclose(np.sign(signs) * pose[twins], pose))).size:
            raise refusal(
                f"the joint {self.joints[wrong[0]]} does not mirror {self.joints[twins[wrong[0]]]} in its axis or its "
                "standing pose. Mend the robot's `standing_pose`, `forward` or `mirror`, or set that to None."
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


def exclude(spec: mujoco.MjSpec, pairs: Sequence[Sequence[str]]) -> None:
    for one, other in pairs:
        spec.add_exclude(bodyname1=one, bodyname2=other)


def _swapped(name: str, one: str, other: str) -> list[str]:
    """Returns the name with one of the two words swapped, as given or in lower case, at each place."""
    return [
        name[:at] + new + name[at + len(old) :]
        for first, second in ((one, other), (one.lower(), other.lower()))
        for at in range(len(name))
        for old, new in ((first, second), (second, first))
        if name.startswith(old, at)
    ]


def _refuse_an_old_mujoco() -> None:
    if tuple(map(int, mujoco.__version__.split(".")[:2])) < _OLDEST_MUJOCO:
        raise refusal(
            f"the built-in robots need MuJoCo 4.2 or newer, and this is {mujoco.__version__}. mjlab pins an older one: "
            "train its tasks here with --task mjlab:ID, and install mpstrain without it for these."
        )


def _motor_of(robot: Robot, joint: str) -> Motor:
    motor: Motor | None = first_match(robot.motors, joint, None)
    if motor is None:
        raise joints.no_motor(robot, joint)
    return motor


def _add_motor(spec: mujoco.MjSpec, joint: mujoco.MjsJoint, motor: Motor) -> mujoco.MjsActuator:
    if motor.armature is not None:
        joint.armature = motor.armature
    if motor.damping is not None:
        joint.damping[0] = motor.damping
    if motor.friction is not None:
        joint.frictionloss = motor.friction
    actuator = spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    actuator.set_to_position(kp=motor.kp, kv=motor.kv)
    actuator.forcerange = -motor.torque, motor.torque
    return actuator


def _drop_the_files_limits(joint: mujoco.MjsJoint, actuator: mujoco.MjsActuator) -> None:
    """A joint's cap on torque, and the defaults for actuators, describe the motors that ours replace."""
    joint.actfrclimited = actuator.ctrllimited = mujoco.mjtLimited.mjLIMITED_FALSE
    actuator.forcelimited = mujoco.mjtLimited.mjLIMITED_TRUE
    actuator.gear, actuator.dyntype = (1, 0, 0, 0, 0, 0), mujoco.mjtDyn.mjDYN_NONE
