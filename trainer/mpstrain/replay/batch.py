"""What goes into replay, what comes out of it, and how an algorithm asks for it to be drawn."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Transitions(NamedTuple):
    """Steps as they happened, with any leading shape. Flags are bool."""

    obs: Tensor
    # `obs` itself where the task has no privileged observation; the same goes for `next_critic_obs`.
    critic_obs: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    # What the world looked like after the action, before any reset.
    next_obs: Tensor
    next_critic_obs: Tensor
    # The step was not finite. It keeps its place in the ring, and is never learned from.
    dropped: Tensor


class Batch(NamedTuple):
    """Sampled rows, ready for a Bellman target: `reward + discount * value(next)`."""

    obs: Tensor
    critic_obs: Tensor
    action: Tensor
    # [rows]: the discounted sum over the n steps that were chained.
    reward: Tensor
    # [rows]: gamma ** n, or 0 if the last of those steps terminated, whether or not it timed out too.
    discount: Tensor
    next_obs: Tensor
    next_critic_obs: Tensor


@dataclass(frozen=True)
class Sampling:
    gamma: float
    # At most this many steps are chained: fewer at an episode's end, a dropped row or the newest step.
    n_step: int = 1
    # A row's weight is max(age_floor, 1 - age / age_decay), with its age in vector steps. None: uniform.
    age_decay: int | None = None
    age_floor: float = 0.1
