"""Describes Unitree's G1 with 29 joints, and its two tasks."""

import math
from collections.abc import Callable
from dataclasses import replace

import mujoco
import numpy as np
from torch import Tensor

from mpstrain.robots import common_terms, velocity
from mpstrain.robots.clip_layouts import Motion
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import CONTROL_HZ, Motor, Published, Robot, first_match
from mpstrain.robots.task import Task
from mpstrain.robots.terms import Reward
from mpstrain.robots.tracking import tracking
from mpstrain.robots.world import World

_SIDES = ("left", "right")
_LEG = ("hip_pitch", "hip_roll", "hip_yaw", "knee", "ankle_pitch", "ankle_roll")
_ARM = ("shoulder_pitch", "shoulder_roll", "shoulder_yaw", "elbow", "wrist_roll", "wrist_pitch", "wrist_yaw")


def _motor(kp: float, kv: float, torque: float, action_limit: float) -> Motor:
    # The gains were chosen for a natural frequency of 10 Hz.
    return Motor(kp=kp, kv=kv, torque=torque, armature=kp / (math.tau * 10) ** 2, action_limit=action_limit)


G1 = Robot(
    name="unitree_g1",
    model_file=Published("asset_zoo/robots/unitree_g1/xmls/g1.xml", ("unitree_g1", "g1_mjlab")),
    joints=(
        *(f"{side}_{joint}_joint" for side in _SIDES for joint in _LEG),
        *(f"waist_{axis}_joint" for axis in ("yaw", "roll", "pitch")),
        *(f"{side}_{joint}_joint" for side in _SIDES for joint in _ARM),
    ),
    motors={
        "hip_pitch": _motor(40.2, 2.56, 88.0, 1.0),
        "hip_yaw|waist_yaw": _motor(40.2, 2.56, 88.0, 0.5),
        "hip_roll": _motor(99.1, 6.31, 139.0, 0.5),
        "knee": _motor(99.1, 6.31, 139.0, 0.8),
        "ankle_pitch": _motor(28.5, 1.81, 50.0, 1.0),
        "ankle_roll|waist": _motor(28.5, 1.81, 50.0, 0.5),
        "wrist_pitch|wrist_yaw": _motor(16.8, 1.07, 5.0, 0.1),
        "shoulder|elbow|wrist_roll": _motor(14.3, 0.91, 25.0, 0.25),
    },
    standing_pose={
        "hip_pitch": -0.312,
        "knee": 0.669,
        "ankle_pitch": -0.363,
        "shoulder_pitch": 0.2,
        "left_shoulder_roll": 0.2,
        "right_shoulder_roll": -0.2,
        "elbow": 0.6,
    },
    standing_height=0.754,
    feet=tuple(f"{side}_ankle_roll_link" for side in _SIDES),
    hands=tuple(f"{side}_wrist_yaw_link" for side in _SIDES),
    torso="torso_link",
    mirror=_SIDES,
)

_POSE_COSTS = {"hip_pitch|knee": 0.01, "hip_roll": 1, "hip_yaw|ankle": 5, "waist|shoulder|elbow|wrist": 50}
G1_KEYS = {
    "env.gait.hz": 1.75,
    "env.rewards.lag": -8,
    "env.rewards.yaw_rate": 6,
    "env.rewards.slip": -9.5,
    "env.rewards.tilt": -5,
    "env.rewards.pose": -0.06,
    "env.terms.fallen.height": 0.5,
    # A foot rises less than it is asked to, and less again under a heavier torso, as in Unitree's own model.
    "env.terms.foot_height.swing_height": 0.095,
    # A foot that catches on the other trips the robot, which it can learn only if they have friction.
    "env.self_friction": True,
}
_FOR_HARDWARE = {
    # These reach beyond the slippery floor, the weak motors and the pushes of the gate of `sim2sim`.
    "env.randomize.friction": (0.2, 1.1),
    "env.randomize.strength": (0.75, 1.1),
    "env.randomize.push_speed": 0.7,
    "env.randomize.push_seconds": 3,
    "env.observations.grip_and_strength": 2,
    # Those make it careful, and with the usual weights it would then give up some of the speed.
    "env.rewards.lag": -10,
    "env.rewards.yaw_rate": 8.5,
    "env.rewards.slip": -12,
    "env.rewards.tilt": -10,
    # To catch itself it needs quick steps, and its soft legs need targets beyond those of a steady walk.
    "env.gait.hz": 1.95,
    "env.action_scale": 1.3,
    # When a step to the side turns into one to the other side, its feet may catch on each other.
    "env.rewards.close_feet": -50,
    # At its own gains the waist is too soft to hold the torso upright.
    "env.stiff_joints": "waist_roll|waist_pitch",
    "env.stiffness": 7,
    # These add little to a walk, and with them it takes much longer to learn.
    "env.held_joints": "shoulder|elbow|wrist|waist_roll|waist_pitch",
}


def on_two_legs(task: Task, foot_tilt: Callable[[World], Tensor], hip_twist: Callable[[World], Tensor]) -> Task:
    return replace(task, like="g1_walk_flat").with_terms(
        Reward("foot_tilt", foot_tilt, -8, eased=True),
        # Without the first of these, the G1 trips over its own feet. With it alone, it presses its knees together.
        Reward("close_feet", velocity.close_feet, -30, eased=True, parameters={"gap": 0.18}),
        Reward("hip_twist", hip_twist, -3, eased=True),
        # Nothing else makes it cost to lean a knee or an ankle on its stop, and a robot may then walk on locked knees.
        Reward("joint_limits", common_terms.joint_limits, -6, eased=True),
    )


G1_WALK = on_two_legs(velocity.walking(G1, _POSE_COSTS), velocity.foot_tilt, velocity.hip_twist).with_keys(
    G1_KEYS | _FOR_HARDWARE
)


def _squats(robot_model: RobotModel) -> Motion:
    """Makes up two slow squats, with the arms swinging and the feet staying where they stand."""
    reach = {"hip_pitch": -0.35, "knee": 0.6, "ankle_pitch": -0.25, "shoulder_pitch": -0.9}
    direction = np.array([first_match(reach, name, 0.0) for name in robot_model.joints])
    data, foot, poses = mujoco.MjData(robot_model.model), robot_model.feet[0], []
    planted = foot.stance + np.array([0, 0, robot_model.standing_height])
    for depth in np.sin(np.linspace(0, 2 * np.pi, 6 * CONTROL_HZ)) ** 2:
        data.qpos = 0, 0, 0, 1, 0, 0, 0, *(robot_model.standing_pose + depth * direction)
        mujoco.mj_kinematics(robot_model.model, data)
        poses.append([*(planted - data.xpos[foot.body]), *data.qpos[3:]])
    return Motion(np.array(poses), CONTROL_HZ)


_LINKS = ("hip_roll", "knee", "shoulder_roll", "elbow")
G1_TRACKING = tracking(G1, [f"{side}_{link}_link" for side in _SIDES for link in _LINKS], _squats)
