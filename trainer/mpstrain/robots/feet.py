"""These terms of a velocity task are about the feet. Each function's docstring is its entry on the keys page."""

import math

import torch
from torch import Tensor

from mpstrain.robots import rotations
from mpstrain.robots.world import World

STATE_SIZE = 5
_X, _Y, _SPEED, _LIFT, _DOWN = range(STATE_SIZE)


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
    sides = world.constant([foot.side for foot in world._constants.rig.feet])
    return _from_base(world)[..., 1] * sides


def feet_down(world: World) -> Tensor:
    """This is 1 for each foot that is on the ground, and 0 for the others."""
    return _stored(world, _DOWN)


def slip(world: World) -> Tensor:
    """This is the sum of the level speeds of the feet that are on the ground, divided by half the number of feet."""
    return 2 * (_stored(world, _SPEED) * feet_down(world)).mean(dim=1)


def missteps(world: World) -> Tensor:
    """This is twice the share of the feet that are down in the middle two thirds of a swing, or up outside one."""
    swing, down = _swing(world), feet_down(world)
    return 2 * (down * (swing > 0.25) + (1 - down) * (swing == 0)).mean(dim=1)


def gait_phase(world: World) -> Tensor:
    """This is each foot's phase `p`, which rises from -1 to 1 in a cycle of the gait, and is 0 while it pauses."""
    phase: Tensor = world._goal.phase()
    return phase


def foot_height(world: World, width: float, swing_height: float) -> Tensor:
    """This is `exp(-sum((h - swing_height * max(0, sin(pi p))^2)^2) / width^2)`, where `h` is a foot's lift."""
    return ((world.foot_height - swing_height * _swing(world)).square().sum(dim=1) / -(width**2)).exp()


def foot_tilt(world: World) -> Tensor:
    """This is the sum of `gx^2 + gy^2` in each foot's frame."""
    return rotations.gravity(world.foot_quat)[..., :2].square().sum(dim=(1, 2))


def close_feet(world: World, gap: float) -> Tensor:
    """This is `max(0, gap - y)`, where the left foot is `y` metres to the left of the right one in the base's frame."""
    left, right = world.foot_position.unbind(dim=1)
    return (gap - rotations.rotate(rotations.inverse(world.base_quat), left - right)[:, 1]).clamp(min=0)


def restless(world: World) -> Tensor:
    """This is the number of feet that are off the ground where the command is zero, and 0 elsewhere."""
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
