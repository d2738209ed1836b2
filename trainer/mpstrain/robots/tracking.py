"""In a tracking task, a robot follows clips with its whole body, wherever on the floor it has drifted.

Each term's docstring is its entry on the keys page.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from mpstrain.config.task_options import TrackingOptions
from mpstrain.robots import common_terms as common
from mpstrain.robots import rotations
from mpstrain.robots.clip_layouts import Motion
from mpstrain.robots.commands import CommandKind
from mpstrain.robots.model import RobotModel
from mpstrain.robots.motion_command import Bodies, MotionCommand
from mpstrain.robots.robot import Robot
from mpstrain.robots.task import Task
from mpstrain.robots.terms import Measure, Observed, Reward, Termination
from mpstrain.robots.world import World

# The tracked bodies are the base, the anchor, the limbs, the feet and the hands.
_ANCHOR = slice(1, 2)


def tracking_task(robot: Robot, *, bodies: Sequence[str] | None = None) -> Task:
    """Returns the task of following the clips in `env.motion_file`, with weights that suit a robot like the G1.

    It tracks the base, the torso, the feet, the hands and these `bodies`. None means each body that a motor moves.
    """
    return tracking(robot, bodies, None)


def tracking(robot: Robot, bodies: Sequence[str] | None, default: Callable[[RobotModel], Motion] | None) -> Task:
    """`default` makes the clip for a run that names none."""
    command = CommandKind(
        TrackingOptions, partial(MotionCommand, bodies, default), {"body_error": -1, "clip_missed": -1}
    )
    task = Task(robot=robot, terms=(), like="g1_motion_tracking", _command=command)
    return task.with_keys({"env.episode_seconds": 10, "env.history": 2}).with_terms(
        Observed("reference_joint_position", reference_joint_position),
        Observed("reference_joint_velocity", reference_joint_velocity),
        # A robot's stock controller knows neither where it is nor how fast it goes, so two terms are off.
        Observed("reference_anchor_position_in_anchor_frame", reference_anchor_position, scale=0),
        Observed("reference_anchor_x_and_y_axes_in_anchor_frame", reference_anchor_axes),
        Observed("base_linear_velocity", common.base_linear_velocity, scale=0),
        Observed("base_angular_velocity", common.base_angular_velocity),
        Observed("joint_position_minus_standing_pose", common.joint_offset),
        Observed("joint_velocity", common.joint_velocity),
        Observed("last_action", common.last_action),
        Observed("body_positions", body_positions, critic_only=True),
        Observed("body_axes", body_axes, critic_only=True),
        Observed("critic_linear_velocity", common.base_linear_velocity, critic_only=True),
        Observed("critic_anchor_position", reference_anchor_position, critic_only=True),
        Observed("action_delay", common.action_delay, critic_only=True),
        Reward("anchor_position", anchor_position, 1, parameters={"width": 0.3}),
        Reward("anchor_rotation", anchor_rotation, 0.5, parameters={"width": 0.4}),
        Reward("body_position", body_position, 2, parameters={"width": 0.3}),
        Reward("body_rotation", body_rotation, 1, parameters={"width": 0.4}),
        Reward("body_velocity", body_velocity, 1, parameters={"width": 1.0}),
        Reward("body_spin", body_spin, 1, parameters={"width": 3.14}),
        Reward("action_rate", common.action_rate, -0.1),
        Reward("joint_limits", common.joint_limits, -2),
        Reward("contacts", common.other_contacts, -0.1),
        Reward("hands_down", hands_down, -0.1, parameters={"height": 0.2}),
        Termination("lost", lost, parameters={"height": 0.3, "tilt": 0.8}),
        Measure("body_error", body_error),
        Measure("clips_finished", clips_finished),
        Measure("clip_missed", clip_missed),
        Measure("stray_contact", common.stray_contact),
        Measure("falls", common.falls),
    )


def reference_joint_position(world: World) -> Tensor:
    """These are the clip's joint angles."""
    return _motion_command(world).wanted_joints()[0]


def reference_joint_velocity(world: World) -> Tensor:
    """These are the clip's joint speeds."""
    return _motion_command(world).wanted_joints()[1]


def reference_anchor_position(world: World) -> Tensor:
    """This is the position of the clip's anchor, in the frame of the robot's."""
    return _positions_from_anchor(world, _wanted(world).position[:, _ANCHOR])


def reference_anchor_axes(world: World) -> Tensor:
    """These are the x and y axes of the clip's anchor, in the frame of the robot's."""
    return _axes_from_anchor(world, _wanted(world).quat[:, _ANCHOR])


def body_positions(world: World) -> Tensor:
    """These are the tracked bodies' positions, in the anchor's frame."""
    return _positions_from_anchor(world, _found(world).position)


def body_axes(world: World) -> Tensor:
    """These are the tracked bodies' x and y axes, in the anchor's frame."""
    return _axes_from_anchor(world, _found(world).quat)


def anchor_position(world: World, width: float) -> Tensor:
    """This is `exp(-d^2 / width^2)`, where `d` is the anchor's distance from the clip's."""
    return _closeness((_wanted(world).position - _found(world).position)[:, _ANCHOR], width)


def anchor_rotation(world: World, width: float) -> Tensor:
    """This is `exp(-d^2 / width^2)`, where `d` is the anchor's angle from the clip's."""
    angle = rotations.angle_between(_wanted(world).quat[:, _ANCHOR], _found(world).quat[:, _ANCHOR])
    return _closeness(angle[..., None], width)


def body_position(world: World, width: float) -> Tensor:
    """This is `exp(-mean(d^2) / width^2)`, where `d` is each body's distance from its place in the moved clip."""
    return _closeness(_offsets(world), width)


def body_rotation(world: World, width: float) -> Tensor:
    """This is `exp(-mean(d^2) / width^2)`, where `d` is each body's angle from its own in the moved clip."""
    angles = rotations.angle_between(rotations.multiply(_turn(world), _wanted(world).quat), _found(world).quat)
    return _closeness(angles[..., None], width)


def body_velocity(world: World, width: float) -> Tensor:
    """This is `exp(-mean(d^2) / width^2)`, where `d` is the error in the velocity of each body's centre of mass."""
    return _closeness(_wanted(world).velocity - _found(world).velocity, width)


def body_spin(world: World, width: float) -> Tensor:
    """This is `exp(-mean(d^2) / width^2)`, where `d` is the error in each body's angular velocity."""
    return _closeness(_wanted(world).spin - _found(world).spin, width)


def hands_down(world: World, height: float) -> Tensor:
    """This is the number of contacts with the ground of those hands that the clip holds over `height` metres up."""
    return (world.hand_contacts * (_wanted(world).position[:, _motion_command(world).hands, 2] > height)).sum(dim=1)


def lost(world: World, height: float, tilt: float) -> Tensor:
    """The anchor, a foot or a hand is `height` metres too high or low, or the anchor's `gz` is off by over `tilt`."""
    heights = _offsets(world)[..., 2].abs()
    found, wanted = (rotations.gravity(bodies.quat[:, 1])[:, 2] for bodies in (_found(world), _wanted(world)))
    worst_height = torch.maximum(heights[:, 1], heights[:, _motion_command(world).ends].amax(dim=1))
    return torch.logical_or(worst_height > height, (wanted - found).abs() > tilt)


def body_error(world: World) -> Tensor:
    """This is the bodies' mean distance from their places in the moved clip, in metres."""
    error: Tensor = _offsets(world).norm(dim=2).mean(dim=1)
    return error


def clips_finished(world: World) -> Tensor:
    """Of the episodes that reach their clip's end or are lost, this is the share that reach the end."""
    return torch.where(world.terminated, 0.0, torch.where(_motion_command(world).is_finished(), 1.0, math.nan))


def clip_missed(world: World) -> Tensor:
    """This is the share of its clip that an episode leaves undone because it is lost. Any other episode counts 0."""
    missed = _motion_command(world).share_left() * world.terminated
    return torch.where(world.terminated | world.truncated, missed, math.nan)


def _motion_command(world: World) -> MotionCommand:
    command: MotionCommand = world._command
    return command


def _wanted(world: World) -> Bodies:
    return world._once("wanted", _motion_command(world).wanted_bodies)


def _found(world: World) -> Bodies:
    names = _motion_command(world).bodies
    return world._once(
        "found", lambda: Bodies(world.body_position(*names), world.body_quat(*names), *world.body_velocities(*names))
    )


def _turn(world: World) -> Tensor:
    """Returns the turn about the vertical that makes the clip face where the robot does."""

    def compute() -> Tensor:
        facing, wanted_facing = _found(world).quat[:, _ANCHOR], _wanted(world).quat[:, _ANCHOR]
        return rotations.heading(rotations.multiply(facing, rotations.inverse(wanted_facing)))

    return world._once("turn", compute)


def _offsets(world: World) -> Tensor:
    """Returns how far each body is from the clip, once that is moved to where the robot stands and faces."""

    def compute() -> Tensor:
        found, wanted = _found(world).position, _wanted(world).position
        origin = torch.cat((found[:, _ANCHOR, :2], wanted[:, _ANCHOR, 2:]), dim=-1)
        return origin + rotations.rotate(_turn(world), wanted - wanted[:, _ANCHOR]) - found

    return world._once("offsets", compute)


def _to_anchor(world: World) -> Tensor:
    return world._once("to anchor", lambda: rotations.inverse(_found(world).quat[:, _ANCHOR]))


def _positions_from_anchor(world: World, positions: Tensor) -> Tensor:
    return rotations.rotate(_to_anchor(world), positions - _found(world).position[:, _ANCHOR]).flatten(1)


def _axes_from_anchor(world: World, quats: Tensor) -> Tensor:
    return rotations.two_axes(rotations.multiply(_to_anchor(world), quats)).flatten(1)


def _closeness(error: Tensor, width: float) -> Tensor:
    """Turns errors of shape [worlds, bodies, components] into a score for each world, which is 1 for no error."""
    return (error.square().sum(dim=2).mean(dim=1) / -(width**2)).exp()
