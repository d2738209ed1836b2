"""In a velocity task, a legged robot follows commands. Each function's docstring is its entry on the keys page."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from mpstrain.config.task_options import VelocityOptions
from mpstrain.env import Mirror
from mpstrain.robots import common_terms as common
from mpstrain.robots import rotations
from mpstrain.robots.commands import CommandKind, VelocityCommand
from mpstrain.robots.robot import Robot
from mpstrain.robots.task import Task
from mpstrain.robots.terms import Measure, Observed, Reward, Termination, Variable
from mpstrain.robots.world import World

_LIKE_A_COMMAND = Mirror([0, 1, 2], [1, -1, -1])
# These are in heights of the robot's base.
_SCAN_AHEAD, _SCAN_LEFT = (-1.2, -0.8, -0.4, 0, 0.4, 0.8, 1.2, 1.6), (-0.7, 0, 0.7)
_LIKE_THE_SCAN = Mirror.join([Mirror([2, 1, 0], [1, 1, 1])] * len(_SCAN_AHEAD))

STATE_SIZE = 5
_X, _Y, _SPEED, _LIFT, _DOWN = range(STATE_SIZE)


def walking(robot: Robot, pose_costs: Mapping[str, float] | None = None) -> Task:
    """Returns the terms that every walking robot has. `pose_costs` is as for `velocity_task`."""
    kind = CommandKind(VelocityOptions, VelocityCommand, {"velocity_error": -1, "yaw_rate_error": -0.5, "falls": -1})
    task = Task(robot=robot, terms=(), like="go1_walk_flat", _command=kind)
    # The actor has no sensor for its speed, its robot's build or the delay, and tells them from its history.
    return task.with_keys({"env.history": 2}).with_terms(
        # A running mean evens out the sway of each step.
        Variable("miss", partial(miss, name="miss"), 3, parameters={"seconds": 0.2}),
        Variable("measured_miss", partial(miss, name="measured_miss"), 3, parameters={"seconds": 0.5}),
        Variable("foot_states", foot_states, STATE_SIZE * len(robot.feet)),
        Observed("base_angular_velocity", common.base_angular_velocity, scale=0.25, mirror="rotation"),
        Observed("gravity", common.gravity, mirror="vector"),
        Observed("joint_position_minus_standing_pose", common.joint_offset, noise=0.01, mirror="joints"),
        Observed("joint_velocity", common.joint_velocity, scale=0.05, noise=0.1, mirror="joints"),
        Observed("last_action", common.last_action, mirror="joints"),
        Observed("command_vx_vy_yaw_rate", command, mirror=_LIKE_A_COMMAND),
        Observed("gait_clock", gait_clock, mirror="clock"),
        Observed("gait_phase_left_right", gait_phase, scale=0, mirror="feet"),
        Observed("height_scan", height_scan, scale=0, noise=0.02, mirror=_LIKE_THE_SCAN),
        Observed("base_linear_velocity", common.base_linear_velocity, scale=2, mirror="vector", critic_only=True),
        Observed("recent_miss", recent_miss, scale=2, mirror=_LIKE_A_COMMAND, critic_only=True),
        Observed("foot_lifts", foot_lifts, scale=10, mirror="feet", critic_only=True),
        Observed("feet_ahead", feet_ahead, scale=5, mirror="feet", critic_only=True),
        Observed("feet_apart", feet_apart, scale=5, mirror="feet", critic_only=True),
        Observed("feet_down", feet_down, mirror="feet", critic_only=True),
        Observed("action_delay", common.action_delay, mirror="same", critic_only=True),
        # A critic that cannot see these judges a slippery floor as if it would grip again at the next step.
        Observed("grip_and_strength", common.grip_and_strength, scale=0, mirror="same", critic_only=True),
        Observed("critic_height_scan", height_scan, scale=0, mirror=_LIKE_THE_SCAN, critic_only=True),
        Reward("velocity", velocity, 8, eased=True, parameters={"width": 0.35, "power": 1}),
        # Far from the command `velocity` is flat. With it alone, a robot may never dare to go at full speed.
        Reward("lag", lag, -5),
        Reward("yaw_rate", yaw_rate, 5, eased=True, parameters={"width": 0.4, "power": 1}),
        Reward("foot_height", foot_height, 4, eased=True, parameters={"width": 0.05, "swing_height": 0.08}),
        Reward("alive", alive, 8, eased=True),
        Reward("sway", sway, -0.125, eased=True),
        Reward("tilt", tilt, -10, eased=True),
        Reward("action_rate", common.action_rate, -0.5, eased=True),
        Reward("pose", partial(pose, costs=dict(pose_costs or {})), -0.5, eased=True),
        Reward("fidget", fidget, -1, eased=True),
        Reward("restless", restless, -2, eased=True),
        Reward("slip", slip, -13, eased=True),
        Reward("missteps", missteps, -3, eased=True),
        Reward("stray_contact", common.stray_contact, -8, eased=True),
        Termination("fallen", fallen, parameters={"degrees": 65, "height": 0.1}),
        Measure("velocity_error", velocity_error),
        Measure("yaw_rate_error", yaw_rate_error),
        Measure("slip", slip),
        Measure("stray_contact", common.stray_contact),
        Measure("falls", common.falls),
    )


def miss(world: World, seconds: float, name: str) -> Tensor:
    """This is the velocity error `(vx, vy, wz) - command`, as a running mean over about `seconds`."""
    motion = torch.cat((world.base_linear_velocity[:, :2], world.base_angular_velocity[:, 2:]), dim=1)
    return torch.lerp(world.state[name], motion - world.command, world.dt / max(seconds, world.dt))


def command(world: World) -> Tensor:
    """This is the command: m/s forward, m/s to the left, and rad/s of turn to the left."""
    return world.command


def gait_clock(world: World) -> Tensor:
    """These are the sine and the cosine of the gait's clock. Both are 0 at a command of zero."""
    clock: Tensor = world._command.clock()
    return clock


def height_scan(world: World) -> Tensor:
    """This is the ground's height at 8 by 3 points around the robot."""
    robot_model = world._constants.robot_model
    return world.height_scan(*([robot_model.height * part for part in parts] for parts in (_SCAN_AHEAD, _SCAN_LEFT)))


def recent_miss(world: World) -> Tensor:
    """This is the variable `miss`."""
    return world.state["miss"]


def velocity(world: World, width: float, power: float) -> Tensor:
    """This is `exp(-(|miss_xy| / width)^power)`."""
    return _closeness(lag(world), width, power)


def lag(world: World) -> Tensor:
    """This is the size of the velocity error, `|miss_xy|`."""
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
    """This makes the joints stand still: it is `|q - q0|^2` where the command is zero, and 0 elsewhere."""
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


def foot_states(world: World) -> Tensor:
    """This holds each foot's place, its level speed over the last step, its lift, and whether it is on the ground."""
    x, y, _ = world.foot_position.unbind(dim=2)
    # Before an episode's first step there was no place to come from.
    speed = torch.hypot(x - _stored(world, _X), y - _stored(world, _Y)) * (world.state["age"][:, None] > 1) / world.dt
    return torch.cat((x, y, speed, world.foot_height, (world.foot_contacts > 0).float()), dim=1)


def foot_lifts(world: World) -> Tensor:
    """This is how far each foot is lifted."""
    return _stored(world, _LIFT)


def feet_ahead(world: World) -> Tensor:
    """This is how far each foot is ahead of the base."""
    return _from_base(world)[..., 0]


def feet_apart(world: World) -> Tensor:
    """This is how far each foot is out to its own side of the base."""
    sides = world.constant([foot.side for foot in world._constants.robot_model.feet])
    return _from_base(world)[..., 1] * sides


def feet_down(world: World) -> Tensor:
    """This is 1 for each foot that is on the ground, and 0 for the others."""
    return _stored(world, _DOWN)


def slip(world: World) -> Tensor:
    """This is the sum of the level speeds of the feet that are on the ground, divided by half the number of feet."""
    return 2 * (_stored(world, _SPEED) * feet_down(world)).mean(dim=1)


def scuff(world: World, height: float) -> Tensor:
    """This is as `slip`, for the feet that are off the ground by less than `height` metres."""
    return 2 * (_stored(world, _SPEED) * (1 - feet_down(world)) * (foot_lifts(world) < height)).mean(dim=1)


def missteps(world: World) -> Tensor:
    """This is twice the share of the feet that are down in the middle two thirds of a swing, or up outside one."""
    swing, down = _swing(world), feet_down(world)
    return 2 * (down * (swing > 0.25) + (1 - down) * (swing == 0)).mean(dim=1)


def gait_phase(world: World) -> Tensor:
    """This is each foot's phase `p`, which rises from -1 to 1 in a cycle of the gait, and is 0 while it pauses."""
    phase: Tensor = world._command.phase()
    return phase


def foot_height(world: World, width: float, swing_height: float) -> Tensor:
    """This is `exp(-sum((h - swing_height * max(0, sin(pi p))^2)^2) / width^2)`, where `h` is a foot's lift."""
    return ((world.foot_height - swing_height * _swing(world)).square().sum(dim=1) / -(width**2)).exp()


def foot_tilt(world: World) -> Tensor:
    """This is the sum of `gx^2 + gy^2` in each foot's frame."""
    return rotations.gravity(world.foot_quat)[..., :2].square().sum(dim=(1, 2))


def close_feet(world: World, gap: float) -> Tensor:
    """This is `max(0, gap - y)`, where the left foot is `y` metres to the left of the right one in the base's frame."""
    left, right = world.foot_position.unbind(dim=1)[:: int(world._constants.robot_model.feet[0].side)]
    return (gap - rotations.rotate(rotations.inverse(world.base_quat), left - right)[:, 1]).clamp(min=0)


def restless(world: World) -> Tensor:
    """This makes the feet stand still: it counts those off the ground where the command is zero, and is 0 elsewhere."""
    return (world.foot_contacts == 0).float().sum(dim=1) * ~world.command.any(dim=1)


def _swing(world: World) -> Tensor:
    """Returns each foot's share of its full lift, as the clock asks for it."""
    return world._once("swing", lambda: (math.pi * gait_phase(world)).sin().clamp(min=0).square())


def _from_base(world: World) -> Tensor:
    """Returns the feet's level places, seen from the base as it faces. Before an episode's first step they are 0."""

    def compute() -> Tensor:
        x, y = _stored(world, _X) - world.base_position[:, :1], _stored(world, _Y) - world.base_position[:, 1:2]
        turn = rotations.inverse(rotations.heading(world.base_quat))[:, None]
        return rotations.rotate(turn, torch.stack((x, y, 0 * x), dim=2)) * (world.state["age"] > 0)[:, None, None]

    return world._once("feet from base", compute)


def _stored(world: World, part: int) -> Tensor:
    return world.state["foot_states"].chunk(STATE_SIZE, dim=1)[part]
