"""A task is a list of these terms. Each has a name, and a function that computes it for all environments at once.

A function is called as `function(world, **parameters)`. On a GPU it becomes part of the collector's CUDA graph, so it
may use only torch operations on what the `World` gives, and must never read a tensor's value on the host.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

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
