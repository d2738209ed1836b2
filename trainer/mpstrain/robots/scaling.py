"""Makes the velocity task for any robot, by scaling the Go2's or the G1's to the length of its legs.

Robots of one shape move alike if lengths grow with the legs, and speeds and periods with the root of that.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from mpstrain.config import keys
from mpstrain.robots import rotations, stance, velocity
from mpstrain.robots.g1 import G1_KEYS, on_two_legs
from mpstrain.robots.go2 import GO2_KEYS
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import Robot
from mpstrain.robots.task import FromModel, Task, options_model
from mpstrain.robots.world import World

# These are the heights of the hips as the two stand.
_GO1_LEG, _G1_LEG = 0.294, 0.654
# Each of these keys grows with this power of the legs' length.
_POWERS = {
    **dict.fromkeys(("env.terms.foot_height.swing_height", "env.terms.foot_height.width"), 1.0),
    "env.randomize.center_of_mass": 1.0,
    "env.gait.hz": -0.5,
}
# These only shrink. Stairs are made for people, and a larger robot does not learn higher speeds in the recipe's time.
_POWERS_WHEN_SMALLER = {
    **dict.fromkeys(("env.stair_height", "env.stair_depth"), 1.0),
    **dict.fromkeys(
        ("env.commands.vx", "env.commands.vy", "env.terms.velocity.width", "env.randomize.push_speed"), 0.5
    ),
    **dict.fromkeys(("env.rewards.lag", "env.rewards.slip"), -0.5),
}
# A policy falls at the ends of the ranges that it has met, so these reach beyond the gate of `sim2sim`.
_PAST_THE_GATE = {"env.randomize.friction": (0.3, 1.3), "env.observations.grip_and_strength": 2}
_UNKNOWN_BIPED = {"env.rewards.pose": -0.02, "env.randomize.push_speed": 0.6}


def velocity_task(robot: Robot, *, pose_costs: Mapping[str, float] | None = None) -> Task:
    """Returns the task of following velocity commands: the G1's for two feet, and else the Go2's, scaled to the robot.

    `pose_costs` maps regular expressions to what it costs such a joint to leave the standing pose. Others cost 1.
    """
    task = velocity.walking(robot, pose_costs).with_keys(_PAST_THE_GATE)
    fitted = {"env.held_joints": FromModel(None, _all_but_the_legs)}
    if len(robot.feet) == 2:
        task = on_two_legs(task, sole_tilt, leg_twist).with_keys(G1_KEYS | _UNKNOWN_BIPED)
        leg, fallen_share = _G1_LEG, 0.66
        fitted["env.terms.close_feet.gap"] = FromModel(0.0, _gap_of_feet)
        fitted["env.rewards.close_feet"] = FromModel(0.0, partial(_scaled, -30, _G1_LEG, -1, np.inf))
    else:
        task, leg, fallen_share = replace(task.with_keys(GO2_KEYS), like="go2_walk_flat"), _GO1_LEG, 0.52
    unscaled, key = keys.defaults_of(options_model(task), "env"), "env.terms.fallen.height"
    fitted[key] = FromModel(unscaled[key], lambda robot_model: round(fallen_share * robot_model.height, 3))
    for key, power in (_POWERS | _POWERS_WHEN_SMALLER).items():
        scale = partial(_scaled, unscaled[key], leg, power, np.inf if key in _POWERS else 1)
        fitted[key] = FromModel(unscaled[key], scale)
    return replace(task, _defaults={**task._defaults, **fitted})


def _leg(robot_model: RobotModel) -> float:
    return float(robot_model.standing().xanchor[robot_model.joint_ids][robot_model.leg_joints(), 2].max(initial=0))


def _scaled(value: object, leg: float, power: float, most: float, robot_model: RobotModel) -> object:
    # The bounds keep each key within its own, whatever the model.
    size = np.clip(_leg(robot_model) / leg, 0.1, min(most, 8))
    return np.round(np.array(value, float) * size**power, 3).tolist()


def _gap_of_feet(robot_model: RobotModel) -> float:
    """Returns a sole's width and some room, since feet that brush each other trip the robot."""
    model, data = robot_model.flat, robot_model.standing()
    parts = stance.geoms_of(model, robot_model.feet[0].sole)
    to_the_left, boxes = data.geom_xmat[parts, 3:6], model.geom_aabb[parts]
    middles = data.geom_xpos[parts, 1] + (to_the_left * boxes[:, :3]).sum(axis=1)
    reaches = (np.abs(to_the_left) * boxes[:, 3:]).sum(axis=1)
    return round(float((middles + reaches).max() - (middles - reaches).min()) + 0.14 * _leg(robot_model), 3)


def _all_but_the_legs(robot_model: RobotModel) -> str | None:
    """Arms and heads add little to a walk, and with them it takes much longer to learn."""
    legs = robot_model.leg_joints()
    return "|".join(f"^{re.escape(name)}$" for at, name in enumerate(robot_model.joints) if at not in legs) or None


def sole_tilt(world: World) -> Tensor:
    """This is the sum of `|g - g0|^2` in each foot's frame, where `g0` is `g` in the standing pose."""
    robot_model = world._constants.robot_model
    level = world._constants.once("level", lambda: -robot_model.standing().xmat[[f.body for f in robot_model.feet], 6:])
    return (rotations.gravity(world.foot_quat) - level).square().sum(dim=(1, 2))


def leg_twist(world: World) -> Tensor:
    """This is `sum((q - q0)^2)` over the joints in the upper half of the legs that do not swing them forward."""

    def twisting() -> list[bool]:
        robot_model = world._constants.robot_model
        data, legs = robot_model.standing(), robot_model.leg_joints()
        axes, heights = data.xaxis[robot_model.joint_ids], data.xanchor[robot_model.joint_ids, 2]
        return [at in legs and abs(axes[at, 1]) < 0.7 and z > heights[legs].max() / 2 for at, z in enumerate(heights)]

    return world.joint_offset.square() @ world._constants.once("twisting", twisting)
