"""These terms serve both kinds of task. Each function's docstring is its entry on the keys page."""

import math

import torch
from torch import Tensor

from mpstrain.robots.world import World


def base_angular_velocity(world: World) -> Tensor:
    """This is the base's angular velocity `w`, in its own frame."""
    return world.base_angular_velocity


def base_linear_velocity(world: World) -> Tensor:
    """This is the base's velocity `v`, in its own frame."""
    return world.base_linear_velocity


def gravity(world: World) -> Tensor:
    """This is the unit vector `g` that points down, in the base's frame."""
    return world.gravity


def joint_offset(world: World) -> Tensor:
    """This is `q - q0`: the joints' angles minus the standing pose."""
    return world.joint_offset


def joint_velocity(world: World) -> Tensor:
    """These are the joints' speeds."""
    return world.joint_velocity


def last_action(world: World) -> Tensor:
    """This is the action `a` that the policy sent last."""
    return world.action


def action_delay(world: World) -> Tensor:
    """This is the number of control steps by which the episode's actions lag."""
    return world.state["delay"][:, None].float()


def grip_and_strength(world: World) -> Tensor:
    """These are the logarithms of the factors on this environment's friction and on its motors' mean `kp`."""
    return world._constants.model_factors.clamp(min=0.01).log()


def action_rate(world: World) -> Tensor:
    """This is `|a - a'|^2`, where `a'` is the action before `a`."""
    return (world.action - world.previous_action).square().sum(dim=1)


def joint_limits(world: World) -> Tensor:
    """This is the sum of how far each joint is outside the middle 90% of its range."""
    low, high = world.joint_limits
    excess: Tensor = (world.joint_position - (low + high) / 2).abs() - 0.45 * (high - low)
    return excess.clamp(min=0).sum(dim=1)


def other_contacts(world: World) -> Tensor:
    """This is the number of contacts with the ground that are no foot's and no hand's."""
    return world.other_contacts


def stray_contact(world: World) -> Tensor:
    """This is 1 while any part of the robot but a foot touches the ground, and otherwise 0."""
    return (world.other_contacts + world.hand_contacts.sum(dim=1) > 0).float()


def falls(world: World) -> Tensor:
    """This is the share of episodes that end in a termination."""
    return torch.where(world.terminated | world.truncated, world.terminated.float(), math.nan)
