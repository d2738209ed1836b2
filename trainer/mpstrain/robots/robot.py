"""Describes a robot as data. All that can be read from its model file is left out."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from mpstrain.api.errors import InputError, Reason

CONTROL_HZ, SUBSTEPS = 50, 3

Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class Motor:
    """A motor pulls its joint to a target angle with the torque `kp * (target - angle) - kv * speed`."""

    kp: float
    kv: float
    # This is the most torque that it gives, in newton metres.
    torque: float
    # This is the rotor's inertia as the joint feels it. None keeps the model's.
    armature: float | None = None
    # These are the joint's own losses, in N m s/rad and N m. None keeps the model's.
    damping: float | None = None
    friction: float | None = None
    # The joint's action lies between minus this and this.
    action_limit: float = 1.0


class Published(NamedTuple):
    """Names a model that is no file of the user's: its path in mjlab's wheel, and its entry in MuJoCo Menagerie."""

    in_mjlab: str
    in_menagerie: tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class Robot:
    """A robot has one free base, and motors on its joints.

    The keys of `motors` and `standing_pose` are regular expressions. The first that is found in a joint's name counts.
    """

    name: str
    # This is an MJCF or a URDF file. A floor and the motors are added to it in memory.
    model_file: str | Path | Published
    motors: Mapping[str, Motor]
    # A joint that is not named here stands at 0 or, if it has no motor, as in the model's first keyframe.
    standing_pose: Mapping[str, float] = field(default_factory=dict)
    # Each names a site, a body or a geom. If that lies far from the sole, as a shin's origin does, the sole is used.
    feet: Sequence[str]
    # These bodies, like the feet, are left out of `World.other_contacts`.
    hands: Sequence[str] = ()
    # This pair of words, such as ("left", "right"), tells a joint's or a foot's name from its twin's. The signs of the
    # mirror follow from the joints' axes. None is for a robot that is not symmetric.
    mirror: tuple[str, str] | None = None
    # These joints have motors, and must be in the model in this order. None takes all that `motors` finds.
    joints: Sequence[str] | None = None
    # A joint with no motor is welded, unless it has a spring, is tied to one with a motor, or is found by one of these
    # regular expressions.
    passive_joints: Sequence[str] = ()
    # The robot faces this way in its base's frame: "x", "-x", "y", "-y", "z", "-z" or a vector. None is "x", and is
    # refused if the model suggests otherwise.
    forward: str | Sequence[float] | None = None
    # `env.randomize.center_of_mass` shifts this body's. None is the base.
    torso: str | None = None
    # The base starts this far above the ground. None is where the feet just touch it.
    standing_height: float | None = None
    # These are the defaults of `env.max_contacts` and `env.max_constraints`.
    max_contacts: int = 128
    max_constraints: int = 256


def first_match(values: Mapping[str, Value], name: str, otherwise: Value) -> Value:
    return next((value for pattern, value in values.items() if finds(pattern, name)), otherwise)


def finds(pattern: str, name: str) -> bool:
    try:
        return bool(re.search(pattern, name))
    except re.error as error:
        raise refusal(f"{pattern!r:.80} is no regular expression: {error}. Write it as in knee|ankle.") from None


def refusal(message: str) -> InputError:
    return InputError(Reason.INVALID_TASK, message)
