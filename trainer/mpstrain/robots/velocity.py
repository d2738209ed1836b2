"""In a velocity task, a legged robot follows commands. Each function's docstring is its entry on the keys page."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from mpstrain.contract.config.task_options import VelocityOptions
from mpstrain.env import Mirror
from mpstrain.robots import common_terms as common
from mpstrain.robots import feet
from mpstrain.robots.commands import Commands
from mpstrain.robots.goal import GoalKind
from mpstrain.robots.robot import Robot
from mpstrain.robots.task import Task
from mpstrain.robots.terms import Measure, Observed, Reward, Termination, Variable
from mpstrain.robots.world import World

_LIKE_A_COMMAND = Mirror([0, 1, 2], [1, -1, -1])


def velocity_task(robot: Robot, *, pose_costs: Mapping[str, float] | None = None) -> Task:
    """Returns the task of following velocity commands, with weights that suit a robot like the Go1.

    `pose_costs` maps regular expressions to what it costs such a joint to leave the standing pose. Others cost 1.
    """
    task = Task(robot=robot, terms=(), like="go1_walk_flat", _goal=GoalKind(VelocityOptions, Commands))
    # The actor has no sensor for its speed, its robot's build or the delay, and tells them from its history.
    return task.with_keys({"env.history": 2}).with_terms(
        Variable("miss", partial(miss, name="miss"), 3, parameters={"seconds": 0.2}),
        Variable("measured_miss", partial(miss, name="measured_miss"), 3, parameters={"seconds": 0.5}),
        Variable("foot_states", feet.foot_states, feet.STATE_SIZE * len(robot.feet)),
        Observed("base_angular_velocity", common.base_angular_velocity, scale=0.25, mirror="rotation"),
        Observed("gravity", common.gravity, mirror="vector"),
        Observed("joint_position_minus_standing_pose", common.joint_offset, noise=0.01, mirror="joints"),
        Observed("joint_velocity", common.joint_velocity, scale=0.05, noise=0.1, mirror="joints"),
        Observed("last_action", common.last_action, mirror="joints"),
        Observed("command_vx_vy_yaw_rate", command, mirror=_LIKE_A_COMMAND),
        Observed("gait_clock", gait_clock, mirror="clock"),
        Observed("gait_phase_left_right", feet.gait_phase, scale=0, mirror="feet"),
        Observed("base_linear_velocity", common.base_linear_velocity, scale=2, mirror="vector", critic_only=True),
        Observed("recent_miss", recent_miss, scale=2, mirror=_LIKE_A_COMMAND, critic_only=True),
        Observed("foot_lifts", feet.foot_lifts, scale=10, mirror="feet", critic_only=True),
        Observed("feet_ahead", feet.feet_ahead, scale=5, mirror="feet", critic_only=True),
        Observed("feet_apart", feet.feet_apart, scale=5, mirror="feet", critic_only=True),
        Observed("feet_down", feet.feet_down, mirror="feet", critic_only=True),
        Observed("action_delay", common.action_delay, mirror="same", critic_only=True),
        Reward("velocity", velocity, 8, eased=True, parameters={"width": 0.35, "power": 1}),
        # Far from the command `velocity` is flat. With it alone, a robot may never dare to go at full speed.
        Reward("lag", lag, -5),
        Reward("yaw_rate", yaw_rate, 5, eased=True, parameters={"width": 0.4, "power": 1}),
        Reward("foot_height", feet.foot_height, 4, eased=True, parameters={"width": 0.05, "swing_height": 0.08}),
        Reward("alive", alive, 8, eased=True),
        Reward("sway", sway, -0.125, eased=True),
        Reward("tilt", tilt, -10, eased=True),
        Reward("action_rate", common.action_rate, -0.5, eased=True),
        Reward("pose", partial(pose, costs=dict(pose_costs or {})), -0.5, eased=True),
        Reward("fidget", fidget, -1, eased=True),
        Reward("restless", feet.restless, -2, eased=True),
        Reward("slip", feet.slip, -13, eased=True),
        Reward("missteps", feet.missteps, -3, eased=True),
        Reward("stray_contact", common.stray_contact, -8, eased=True),
        Termination("fallen", fallen, parameters={"degrees": 65, "height": 0.1}),
        Measure("velocity_error", velocity_error),
        Measure("yaw_rate_error", yaw_rate_error),
        Measure("slip", feet.slip),
        Measure("stray_contact", common.stray_contact),
        Measure("falls", common.falls),
    )


def miss(world: World, seconds: float, name: str) -> Tensor:
    """This is a running mean, over about `seconds`, of `(vx, vy, wz) - command`. It evens out the sway of each step."""
    motion = torch.cat((world.base_linear_velocity[:, :2], world.base_angular_velocity[:, 2:]), dim=1)
    return torch.lerp(world.state[name], motion - world.command, world.dt / max(seconds, world.dt))


def command(world: World) -> Tensor:
    """This is the command: m/s forward, m/s to the left, and rad/s of turn to the left."""
    return world.command


def gait_clock(world: World) -> Tensor:
    """These are the sine and the cosine of the gait's clock. Both are 0 at a command of zero."""
    clock: Tensor = world._goal.clock()
    return clock


def recent_miss(world: World) -> Tensor:
    """This is the variable `miss`."""
    return world.state["miss"]


def velocity(world: World, width: float, power: float) -> Tensor:
    """This is `exp(-(|miss_xy| / width)^power)`."""
    return _closeness(lag(world), width, power)


def lag(world: World) -> Tensor:
    """This is `|miss_xy|`."""
    distance: Tensor = world.state["miss"][:, :2].norm(dim=1)
    return distance


def yaw_rate(world: World, width: float, power: float) -> Tensor:
    """This is `exp(-(|miss_yaw| / width)^power)`."""
    return _closeness(world.state["miss"][:, 2].abs(), width, power)


def alive(world: World) -> Tensor:
    """This is 1."""
    return torch.ones_like(world.base_position[:, 0])


def sway(world: World) -> Tensor:
    """This is `wx^2 + wy^2`."""
    return world.base_angular_velocity[:, :2].square().sum(dim=1)


def tilt(world: World) -> Tensor:
    """This is `gx^2 + gy^2`."""
    return world.gravity[:, :2].square().sum(dim=1)


def hip_twist(world: World) -> Tensor:
    """This is `sum((q - q0)^2)` over the joints that roll and yaw the hips."""
    return world.joint_offset[:, world.joints("hip_roll|hip_yaw")].square().sum(dim=1)


def pose(world: World, costs: Mapping[str, float]) -> Tensor:
    """This is `sum(c (q - q0)^2)`, where `c` is each joint's cost."""
    return world.joint_offset.square() @ world.per_joint(costs, 1.0)


def fidget(world: World) -> Tensor:
    """This is `|q - q0|^2` where the command is zero, and 0 elsewhere."""
    return world.joint_offset.square().sum(dim=1) * ~world.command.any(dim=1)


def fallen(world: World, degrees: float, height: float) -> Tensor:
    """The base leans by more than `degrees`, or is less than `height` metres above the ground."""
    return (world.gravity[:, 2] > -math.cos(math.radians(degrees))) | (world.base_height < height)


def velocity_error(world: World) -> Tensor:
    """This is `|measured_miss_xy|`, in m/s."""
    error: Tensor = world.state["measured_miss"][:, :2].norm(dim=1)
    return error


def yaw_rate_error(world: World) -> Tensor:
    """This is `|measured_miss_yaw|`, in rad/s."""
    return world.state["measured_miss"][:, 2].abs()


def _closeness(error: Tensor, width: float, power: float) -> Tensor:
    return torch.exp(error.pow(power) / -(width**power))
