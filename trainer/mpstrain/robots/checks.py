"""Tries a robot in the simulator before it is trained, and refuses one that has not been understood rightly."""

import copy
import math
import re
from dataclasses import asdict
from typing import NamedTuple

import mujoco
import numpy as np

from mpstrain.robots import ground, joints, stance
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import CONTROL_HZ, SUBSTEPS, finds, refusal
from mpstrain.robots.stance import Floats

# These are shares of the robot's height.
_MAX_MISMATCH, _MAX_FOOT_GAP, _MAX_SAG = 0.03, 0.1, 1 / 3
# Mirrored motions may differ by this share of their size. Real robots have a battery or a cable on one side.
_MAX_DRIFT = 0.1
_MAX_OVERLAP_M = 0.005
# These are in rad/s.
_AT_REST, _BLOWN_UP = 3, 500
_STANDING_S, _TRANSITION_S, _TRANSITIONS = 1.5, 0.1, 8
_FLIP = np.array([1, -1, 1])
_LEFT, _RIGHT = (rf"{word}|(?<![a-z])([fhbmr]?{word[0]}|{word[0]}[fhbm])(?![a-z])" for word in ("left", "right"))


class Rest(NamedTuple):
    """Describes the robot as it stands under its own motors."""

    height: float
    # This gives each motor's torque.
    loads: Floats


def check_robot(robot_model: RobotModel) -> Rest:
    """Raises InputError, with the part and the fix."""
    for check in (_patterns, _motors, _pose, _wheels, _forward, _mirror, _feet, _overlaps):
        check(robot_model)
    return _stand(robot_model)


def _patterns(robot_model: RobotModel) -> None:
    robot, (driven, passive, welded) = robot_model.robot, robot_model.sorted_joints
    names = [*driven, *passive, *welded]
    for field in ("motors", "standing_pose", "passive_joints"):
        unclaimed = names
        for pattern in getattr(robot, field):
            rest = [name for name in unclaimed if not finds(pattern, name)]
            if rest == unclaimed:
                is_hidden = any(finds(pattern, name) for name in names)
                why = "only joints that an earlier one has taken" if is_hidden else f"none of {', '.join(names)}"
                raise refusal(f"the pattern {pattern!r:.80} in the robot's `{field}` finds {why}. Mend or remove it.")
            unclaimed = rest
    for name in (*robot.hands, *([robot.torso] if robot.torso else [])):
        robot_model.body(name)


def _motors(robot_model: RobotModel) -> None:
    for joint, motor in zip(robot_model.joints, robot_model.motors, strict=True):
        for field, value in asdict(motor).items():
            must_act = field in ("kp", "torque")
            if value is not None and not (0 <= value < math.inf and (value or not must_act)):
                needed = "above 0" if must_act else "of 0 or more"
                raise refusal(f"the motor of the joint {joint} has {field}={value}. Give it a number {needed}.")
    model = robot_model.flat
    for number in np.flatnonzero((model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & (model.eq_active0 != 0)):
        if set(geared := (model.eq_obj1id[number], model.eq_obj2id[number])) <= set(robot_model.joint_ids):
            one, other = (model.joint(joint).name for joint in geared)
            raise refusal(
                f"the joints {one} and {other} are geared to each other, and both have a motor. "
                "Name the one that follows in the robot's `passive_joints`."
            )


def _pose(robot_model: RobotModel) -> None:
    asked, welded = robot_model.robot.standing_pose, robot_model.sorted_joints.welded
    pose = dict(zip(robot_model.joints, robot_model.standing_pose, strict=True))
    pose |= {joint: angle for joint, angle in welded.items() if any(finds(pattern, joint) for pattern in asked)}
    for joint, angle in pose.items():
        low, high = robot_model.joint_ranges[joint]
        if not (low - 1e-3 <= angle <= high + 1e-3 and math.isfinite(angle)):
            raise refusal(
                f"the joint {joint} would stand at {angle:g}, outside its range of {low:.3g} to {high:.3g}. "
                "Give it an angle in that range, in radians, in the robot's `standing_pose`."
            )


def _wheels(robot_model: RobotModel) -> None:
    """A wheel can turn all the way round, and touches the ground all the while."""
    model, data = robot_model.flat, robot_model.standing()
    tolerance = _MAX_MISMATCH * robot_model.height
    for name, joint in zip(robot_model.joints, robot_model.joint_ids, strict=True):
        parts = stance.geoms_of(model, model.jnt_bodyid[joint])
        if not parts or np.ptp(robot_model.joint_ranges[name]) < 2 * math.tau or abs(data.xaxis[joint, 2]) > 0.5:
            continue
        lowest = []
        for _ in range(6):
            data.joint(name).qpos += math.tau / 6
            mujoco.mj_kinematics(model, data)
            lowest.append(min(map(stance.heights(model, data).__getitem__, parts)))
        if max(map(abs, lowest)) < tolerance:
            raise refusal(
                f"the joint {name} is a wheel, and a motor here holds an angle, not a speed. To walk on locked wheels, "
                "list the robot's `joints` without them."
            )


def _forward(robot_model: RobotModel) -> None:
    if robot_model.robot.forward is not None:
        return
    model, data = robot_model.flat, robot_model.standing()
    anchors = data.xanchor[robot_model.joint_ids]
    names = [re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower() for name in robot_model.joints]
    left, right = ([bool(re.search(side, name)) for name in names] for side in (_LEFT, _RIGHT))
    if any(left) and sum(left) == sum(right) and (across := (anchors[left] - anchors[right]).mean(axis=0)[:2]).any():
        angle = math.atan2(-across[0], across[1])
        clue = f"{robot_model.joints[left.index(True)]} and its like are not on its left"
    else:
        points = np.vstack((anchors, data.xipos[model.body_weldid != 0]))
        angle = _plane_of_symmetry(points, _MAX_MISMATCH * robot_model.height)
        if len(robot_model.feet) == 2:
            across = robot_model.feet[0].stance - robot_model.feet[1].stance
            angle = math.atan(-across[0] / (across[1] or 1e-9))
        clue = f"its feet {', '.join(robot_model.robot.feet)} do not stand evenly to the left and right"
    if abs(angle) > math.radians(10):
        likely = np.array([math.cos(angle), math.sin(angle), 0]) @ robot_model.axes
        raise refusal(
            f"the robot {robot_model.robot.name} does not seem to face along x, because then {clue}, and no mirror "
            f"would fit it. Set its `forward`, perhaps to {stance.axis_name(likely)}, and look at `mpstrain check`."
        )


def _plane_of_symmetry(points: Floats, tolerance: float) -> float:
    """Returns the heading of the upright plane that mirrors the points best, or 0 if none is clearly better."""
    points = points - points.mean(axis=0)

    def mismatch(angle: float) -> float:
        normal = np.array([-math.sin(angle), math.cos(angle), 0])
        mirrored = points - 2 * np.outer(points @ normal, normal)
        return float(np.linalg.norm(points[:, None] - mirrored, axis=2).min(axis=1).mean())

    best = min(np.radians(np.arange(-85, 91, 5)).tolist(), key=mismatch)
    return float(best) if mismatch(0) > max(tolerance, 2 * mismatch(best)) else 0.0


def _mirror(robot_model: RobotModel) -> None:
    """Plays random actions and their mirror images in free space, where no contact leaves the outcome to luck."""
    mirror, feet = robot_model.joint_mirror, robot_model.foot_mirror
    if not (mirror and feet):
        return
    model, random = joints.in_free_space(robot_model.flat), np.random.default_rng(0)
    twins, signs, names = list(mirror.index), np.array(mirror.sign), robot_model.joints

    def refuse(kind: str, parts: list[str], index: list[int], errors: Floats, unit: str) -> Exception:
        worst = int(errors.argmax())
        other = "itself, as it must with no twin" if index[worst] == worst else parts[index[worst]]
        return refusal(
            f"the {kind} {parts[worst]} does not mirror {other}: under mirrored actions they are {errors[worst]:.2f} "
            f"{unit} apart. Mend the model, the motors or the words in the robot's `mirror`, or set that to None."
        )

    def outcome(action: Floats) -> tuple[Floats, Floats]:
        data = robot_model.standing(model)
        data.ctrl += action
        _step(robot_model, data, round(_TRANSITION_S * CONTROL_HZ * SUBSTEPS))
        mujoco.mj_kinematics(model, data)
        places = [data.xpos[f.body] + data.xmat[f.body].reshape(3, 3) @ f.offset for f in robot_model.feet]
        return data.qpos[model.jnt_qposadr[robot_model.joint_ids]] - robot_model.standing_pose, np.array(places)

    gaps, drifts, sizes = [], [], []
    plane = np.mean([foot.stance[1] for foot in robot_model.feet]) * np.array([0, 1, 0])
    for action in random.uniform(-0.3, 0.3, (_TRANSITIONS, len(names))):
        (angles, places), (their_angles, their_places) = outcome(action), outcome(signs * action[twins])
        gaps.append(np.linalg.norm((places - plane)[list(feet.index)] * _FLIP - (their_places - plane), axis=1))
        drifts.append(np.abs(signs * angles[twins] - their_angles))
        sizes.append(np.abs(angles).mean())
    if (gap := np.mean(gaps, axis=0)).max() > _MAX_MISMATCH * robot_model.height:
        raise refuse("foot", list(robot_model.robot.feet), list(feet.index), gap, "m")
    if (drift := np.mean(drifts, axis=0)).max() > _MAX_DRIFT * np.mean(sizes):
        raise refuse("joint", names, twins, drift, "rad")
    for name, twin, sign, motor in zip(names, twins, signs, robot_model.motors, strict=True):
        ranges = robot_model.joint_ranges[name], sorted(sign * np.array(robot_model.joint_ranges[names[twin]]))
        # Two ranges need agree only as far as an action can reach.
        reach = robot_model.standing_pose[names.index(name)] + np.array([-1, 1]) * motor.action_limit
        if motor != robot_model.motors[twin] or np.abs(np.subtract(*np.clip(ranges, *reach))).max() > 0.1:
            raise refusal(
                f"the joint {name} does not mirror {names[twin]} in its motor or its range. Make them alike, or set "
                "the robot's `mirror` to None."
            )


def _feet(robot_model: RobotModel) -> None:
    model, robot = robot_model.flat, robot_model.robot
    height_of = stance.heights(model, robot_model.standing())
    claimed: dict[int, str] = {}
    for name, foot in zip(robot.feet, robot_model.feet, strict=True):
        parts = stance.geoms_of(model, foot.sole)
        if shared := [claimed[geom] for geom in parts if geom in claimed]:
            raise refusal(f"the feet {shared[0]} and {name} are one part of the robot. Name each foot once in `feet`.")
        claimed |= dict.fromkeys(parts, name)
        if (gap := min(map(height_of.__getitem__, parts))) > _MAX_FOOT_GAP * robot_model.height:
            raise refusal(
                f"the foot {name} hangs {gap:.2f} m above the ground as the robot stands. "
                "Mend the robot's `standing_pose`, or its `feet`."
            )
    if strays := [geom for geom, height in height_of.items() if height <= 0 and geom not in claimed]:
        raise refusal(
            f"{_body_of(model, min(strays, key=height_of.__getitem__))} touches the ground in the standing pose, and "
            "is no foot. Add it to the robot's `feet`, or mend its `standing_pose`."
        )
    if abs(off := robot_model.standing_height - robot_model.standing_qpos[2]) > _MAX_SAG * robot_model.height:
        raise refusal(f"the robot's `standing_height` puts its soles {off:.2f} m above the ground. Remove it.")


def _overlaps(robot_model: RobotModel) -> None:
    for (one, other), depth in robot_model.overlaps(robot_model.standing_qpos).items():
        if depth > _MAX_OVERLAP_M:
            raise refusal(
                f"the bodies {one} and {other} overlap by {100 * depth:.1f} cm in the standing pose, and would push "
                "each other apart. Mend the robot's `standing_pose`, or the shapes with which they collide."
            )


def _stand(robot_model: RobotModel) -> Rest:
    """The base is free only to sink, since keeping the balance is the policy's job."""
    model = copy.copy(robot_model.flat)
    model.dof_armature[[0, 1, 3, 4, 5]] = 1e6
    fixtures = ground.fixtures(model)
    model.geom_contype[fixtures] = model.geom_conaffinity[fixtures] = 0
    data, torques = robot_model.standing(model), []
    for _ in range(round(_STANDING_S * CONTROL_HZ)):
        _step(robot_model, data, SUBSTEPS)
        torques.append(data.actuator_force.copy())
    loads, limits = np.abs(torques[-CONTROL_HZ // 2 :]).mean(axis=0), model.actuator_forcerange[:, 1]
    sag, offsets = robot_model.standing_qpos[2] - data.qpos[2], np.abs(data.actuator_length - data.ctrl)
    name = robot_model.robot.name
    _refuse_speeds_over(_AT_REST, robot_model, data)
    worst = int((loads / limits).argmax())
    if loads[worst] > 0.95 * limits[worst]:
        raise refusal(
            f"{name} cannot stand: the motor of {robot_model.joints[worst]} needs all of its {limits[worst]:g} N m to "
            f"hold {model.body_subtreemass[robot_model.base]:.3g} kg. Raise its `torque`, or mend the `standing_pose`."
        )
    of_feet = {geom for foot in robot_model.feet for geom in stance.geoms_of(model, foot.sole)}
    strays = [geom for geom, height in stance.heights(model, data).items() if height <= 0 and geom not in of_feet]
    if strays or sag > _MAX_SAG * robot_model.height:
        outcome = f"onto {_body_of(model, strays[0])}" if strays else f"by {sag:.2f} m"
        raise refusal(
            f"{name} cannot stand: it sinks {outcome}, as the joint {robot_model.joints[offsets.argmax()]} gives way "
            f"by {offsets.max():.2f} rad. Raise that motor's `kp`, or mend the `standing_pose`."
        )
    return Rest(robot_model.height - sag, loads)


def _step(robot_model: RobotModel, data: mujoco.MjData, steps: int) -> None:
    for _ in range(steps):
        mujoco.mj_step(data.model, data)
        _refuse_speeds_over(_BLOWN_UP, robot_model, data)


def _refuse_speeds_over(most: float, robot_model: RobotModel, data: mujoco.MjData) -> None:
    if not (speeds := np.abs(data.qvel[6:])).max() <= most:
        joint = data.model.joint(data.model.dof_jntid[6 + speeds.argmax()]).name
        raise refusal(
            f"the joint {joint} shakes at {speeds.max():.0f} rad/s, and does not come to rest. "
            f"Give it or its motor in {robot_model.robot.name} an `armature` or more damping, or less `kp`."
        )


def _body_of(model: mujoco.MjModel, geom: int) -> str:
    return f"the body {model.body(model.geom_bodyid[geom]).name}"
