"""Turns a robot's model file into the scene that is simulated. A floor and the motors are added here, in memory."""

import logging
from collections.abc import Sequence
from pathlib import Path

import mujoco

from mpstrain.robots import ground, model_files
from mpstrain.robots.robot import CONTROL_HZ, SUBSTEPS, Motor, Robot, first_match, refusal

log = logging.getLogger(__name__)

_OLDEST_MUJOCO = (4, 2)


def build_spec(robot: Robot, model_file: str | None, *, visible: bool = False) -> mujoco.MjSpec:
    """Returns the robot on a flat floor, among whatever else its file holds. Only a visible one has its meshes."""
    if tuple(map(int, mujoco.__version__.split(".")[:2])) < _OLDEST_MUJOCO:
        raise refusal(
            f"the built-in robots need MuJoCo 4.2 or newer, and this is {mujoco.__version__}. mjlab pins an older one: "
            "train its tasks here with --task mjlab:ID, and install mpstrain without it for these."
        )
    spec = model_files.load(model_file or robot.model_file)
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
