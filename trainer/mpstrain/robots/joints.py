"""Sorts a model's joints into those with a motor, those that move by themselves, and those that are welded."""

import copy
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

from mpstrain.robots.model_files import compile_spec
from mpstrain.robots.robot import Robot, finds, first_match, refusal

_JOINT, _EQUALITY, _WRAP = mujoco.mjtJoint, mujoco.mjtEq, mujoco.mjtWrap
_SETTLING_STEPS = 300


class Joints(NamedTuple):
    driven: list[str]
    passive: list[str]
    # This gives the angle at which each is welded.
    welded: dict[str, float]


def name_all(spec: mujoco.MjSpec) -> None:
    for kind, elements in (("joint", spec.joints), ("body", spec.bodies)):
        for number, element in enumerate(elements):
            element.name = element.name or f"unnamed_{kind}_{number}"


def sort_joints(model: mujoco.MjModel, robot: Robot, about: str, *, weld_at_rest: bool) -> Joints:
    """`about` names the model in messages. `weld_at_rest` welds each joint with no motor, as the file has it."""
    movable = {model.joint(j).name: j for j in range(model.njnt) if model.jnt_type[j] != _JOINT.mjJNT_FREE}
    declared = {name for name in movable if any(finds(pattern, name) for pattern in robot.passive_joints)}
    if robot.joints is None:
        driven = [name for name in movable if name not in declared and first_match(robot.motors, name, None)]
    else:
        driven = _as_listed(robot.joints, list(movable), about)
    for name in driven:
        if model.jnt_type[movable[name]] == _JOINT.mjJNT_BALL:
            raise refusal(f"{about} has the ball joint {name}, which no motor can drive. Add it to `passive_joints`.")
    others = {name: joint for name, joint in movable.items() if name not in driven}
    if weld_at_rest:
        return Joints(driven, [], {name: float(model.qpos0[model.jnt_qposadr[j]]) for name, j in others.items()})
    moving = tied_to(model, {movable[name] for name in (*driven, *declared)})
    passive = [name for name, j in others.items() if j in moving or (model.jnt_stiffness[j] and _is_robots(model, j))]
    rest = model.key_qpos[0] if model.nkey else model.qpos0
    welded = {
        name: first_match(robot.standing_pose, name, float(rest[model.jnt_qposadr[joint]]))
        for name, joint in others.items()
        if name not in passive
    }
    if robot.joints is None and (loose := [name for name in welded if _is_robots(model, movable[name])]):
        raise no_motor(robot, loose[0])
    return Joints(driven, passive, welded)


def no_motor(robot: Robot, joint: str) -> Exception:
    return refusal(
        f"the robot {robot.name} has no motor for the joint {joint}. Add one to its `motors`, name it in "
        "`passive_joints`, or list its `joints` without this one, which welds it."
    )


def _as_listed(wanted: Sequence[str], names: Sequence[str], about: str) -> list[str]:
    if missing := [joint for joint in wanted if joint not in names]:
        raise refusal(f"{about} lacks the joint {missing[0]}. Is it another robot's?")
    found = [name for name in names if name in wanted]
    for ours, theirs in itertools.zip_longest(wanted, found, fillvalue="none"):
        if ours != theirs:
            raise refusal(f"{about} has the joint {theirs} where {ours} belongs. List `joints` in the model's order.")
    return found


def _is_robots(model: mujoco.MjModel, joint: int) -> bool:
    return bool(model.jnt_type[min(joints_above(model, model.jnt_bodyid[joint]))] == _JOINT.mjJNT_FREE)


def joints_above(model: mujoco.MjModel, body: int) -> set[int]:
    """Returns the joints that move this body."""
    if not body:
        return set()
    own = range(model.body_jntadr[body], model.body_jntadr[body] + model.body_jntnum[body])
    return {*own, *joints_above(model, model.body_parentid[body])}


def tied_to(model: mujoco.MjModel, joints: set[int]) -> set[int]:
    """Returns these joints and all that gears, tendons or closed loops tie to them."""
    stiff = np.flatnonzero((model.tendon_limited != 0) | (model.tendon_stiffness != 0))
    ties = [_of_equality(model, number) for number in np.flatnonzero(model.eq_active0).tolist()]
    ties += [_of_tendon(model, number) for number in stiff.tolist()]
    while more := set().union(*(tie for tie in ties if tie & joints)) - joints:
        joints = joints | more
    return joints


def _of_equality(model: mujoco.MjModel, number: int) -> set[int]:
    kind, ends = model.eq_type[number], [end for end in (model.eq_obj1id[number], model.eq_obj2id[number]) if end >= 0]
    if kind == _EQUALITY.mjEQ_JOINT:
        return set(ends)
    if kind == _EQUALITY.mjEQ_TENDON:
        return {joint for end in ends for joint in _of_tendon(model, end)}
    if kind not in (_EQUALITY.mjEQ_CONNECT.value, _EQUALITY.mjEQ_WELD.value):
        return set()
    return _between(model, model.site_bodyid[ends] if model.eq_objtype[number] == mujoco.mjtObj.mjOBJ_SITE else ends)


def _of_tendon(model: mujoco.MjModel, number: int) -> set[int]:
    path = slice(model.tendon_adr[number], model.tendon_adr[number] + model.tendon_num[number])
    kinds, parts = model.wrap_type[path], model.wrap_objid[path]
    return {*parts[kinds == _WRAP.mjWRAP_JOINT], *_between(model, model.site_bodyid[parts[kinds == _WRAP.mjWRAP_SITE]])}


def _between(model: mujoco.MjModel, bodies: Collection[int]) -> set[int]:
    return {j for a, b in itertools.pairwise(bodies) for j in joints_above(model, a) ^ joints_above(model, b)}


def weld(spec: mujoco.MjSpec, angles: Mapping[str, float]) -> None:
    """Removes these joints, and what acts on them, and leaves their bodies at these angles."""
    if not angles:
        return
    model = compile_spec(spec)
    data, gone = mujoco.MjData(model), {model.joint(name).id for name in angles}
    turned = set()
    for name, angle in angles.items():
        if model.joint(name).type != _JOINT.mjJNT_BALL and angle != data.joint(name).qpos:
            data.joint(name).qpos = angle
            turned.add(int(model.joint(name).bodyid[0]))
    mujoco.mj_kinematics(model, data)
    for body in turned:
        _move_to(spec.body(model.body(body).name), model, data)
    doomed = [element for n, element in enumerate(spec.equalities) if _of_equality(model, n) & gone]
    doomed += [element for n, element in enumerate(spec.tendons) if _of_tendon(model, n) & gone]
    for element in (*doomed, *map(spec.joint, angles)):
        spec.delete(element)


def _move_to(body: mujoco.MjsBody, model: mujoco.MjModel, data: mujoco.MjData) -> None:
    """Gives a body, and the joints that it keeps, the place that they have in `data`."""
    own, parent = data.body(body.name), data.body(model.body(body.name).parentid[0])
    to_own, to_parent = own.xmat.reshape(3, 3).T, parent.xmat.reshape(3, 3).T
    body.set_frame(body.parent.add_frame())
    body.pos, body.alt.type = to_parent @ (own.xpos - parent.xpos), mujoco.mjtOrientation.mjORIENTATION_QUAT
    mujoco.mju_mat2Quat(body.quat, (to_parent @ to_own.T).ravel())
    for joint in body.joints:
        placed = data.joint(joint.name)
        joint.set_frame(body.add_frame())
        joint.pos, joint.axis = to_own @ (placed.xanchor - own.xpos), to_own @ placed.xaxis


def in_free_space(model: mujoco.MjModel) -> mujoco.MjModel:
    """Returns the model with neither gravity nor contacts."""
    model = copy.copy(model)
    model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT | mujoco.mjtDisableBit.mjDSBL_GRAVITY
    return model


def settled(model: mujoco.MjModel, driven: Sequence[int], pose: Sequence[float]) -> NDArray[np.float64]:
    """Returns all joints' positions in this pose of the driven ones. The others go where their ties take them."""
    qpos: NDArray[np.float64] = model.qpos0.copy()
    places = model.jnt_qposadr[driven]
    if len(driven) < model.njnt - 1:
        model = in_free_space(model)
        data = mujoco.MjData(model)
        model.dof_armature[[*range(6), *model.jnt_dofadr[driven]]] = 1e6
        for share in np.linspace(0, 2, _SETTLING_STEPS).clip(max=1):
            data.qpos[places] = qpos[places] + share * (pose - qpos[places])
            data.qvel *= 0.8
            mujoco.mj_step(model, data)
        qpos = data.qpos.copy()
    qpos[places] = pose
    return qpos[7:]
