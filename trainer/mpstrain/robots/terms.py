"""A task is a list of these terms. Each has a name, and a function that computes it for all environments at once.

A function is called as `function(world, **parameters)`. On a GPU it becomes part of the collector's CUDA graph, so it
may use only torch operations on what the `World` gives, and must never read a tensor's value on the host.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from mpstrain.env import Mirror


@dataclass(frozen=True)
class Term:
    name: str
    function: Callable[..., Tensor]
    _: KW_ONLY
    # Each of these is also the key `env.terms.NAME.PARAMETER`.
    parameters: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Observed(Term):
    """Gives a row of numbers for each environment, which joins the observation.

    Its scale is also the key `env.observations.NAME`, and a scale of 0 leaves the term out.
    """

    _: KW_ONLY
    scale: float = 1.0
    # The actor sees the term with uniform noise of at most this size, which is added before the scale.
    noise: float = 0.0
    # This says how the row looks in a left-right mirror: as a `vector` or a `rotation` in the base's frame, as one
    # number for each of the `joints` or `feet`, as the gait's `clock`, or the `same`. If a term has none, the task has
    # no mirror.
    mirror: Mirror | Literal["vector", "rotation", "joints", "feet", "clock", "same"] | None = None
    # This is for what a simulator knows and a robot does not.
    critic_only: bool = False


@dataclass(frozen=True)
class Reward(Term):
    """Gives a number for each environment. A step pays its seconds times the weight times that number.

    The weight is also the key `env.rewards.NAME`, and the term's share is logged as `reward/NAME`.
    """

    weight: float
    _: KW_ONLY
    # If this is true and the weight is negative, the weight is multiplied by `env.penalty_scale`.
    eased: bool = False


@dataclass(frozen=True)
class Termination(Term):
    """Gives a flag for each environment, which is true where the episode has failed.

    The key `env.terminations.NAME=false` turns it off.
    """


@dataclass(frozen=True)
class Measure(Term):
    """Gives a number for each environment, or NaN for none. Its mean is logged and evaluated as `task/NAME`."""


@dataclass(frozen=True)
class Variable(Term):
    """Keeps a row of `size` numbers for each environment, as `world.state[NAME]`, and in checkpoints.

    The row is 0 when an episode starts. The function gives its next value, after the physics and before other terms.
    """

    size: int


@dataclass(frozen=True)
class Event(Term):
    """Changes the simulation. The key `env.events.NAME=false` turns it off.

    At the `start` of a run, the function gets the `Models` and edits them. At each `reset`, or in each environment at
    an `interval` that is random and lasts `seconds` on average, it gets the `World` and returns a `Change`. Of the
    physics, it can read only the base and the joints.
    """

    function: Callable[..., Any]
    when: Literal["start", "reset", "interval"]
    _: KW_ONLY
    seconds: float | None = None


class Change(NamedTuple):
    """Holds a row for each environment in each part that is not None. All but the last two are added to the state."""

    # These three are for a reset alone. The position follows the ground. The turn is a quaternion in the world's frame.
    base_position: Tensor | None = None
    base_turn: Tensor | None = None
    joint_position: Tensor | None = None
    # This is in the world's frame.
    base_velocity: Tensor | None = None
    # This is in the base's frame.
    base_angular_velocity: Tensor | None = None
    joint_velocity: Tensor | None = None
    # This pulls at the base's centre of mass, in the world's frame, until the next such change or the episode's end.
    base_force: Tensor | None = None
    # This gives variables new values, by their names.
    variables: Mapping[str, Tensor] | None = None


@dataclass(frozen=True)
class Command(Term):
    """Draws a row of `size` numbers, `world.state[NAME]`, at each reset and whenever the last one has run out.

    One that is called `command` takes the place of a velocity task's own. Of the physics, the function can read only
    the base and the joints. The key `env.events.NAME=false` turns it off, which leaves zeros or the task's own.
    """

    size: int
    _: KW_ONLY
    # A row lasts from the first to the second of these. None is for the whole episode.
    seconds: tuple[float, float] | None = None
