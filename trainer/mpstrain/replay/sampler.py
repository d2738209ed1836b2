"""The sampler chooses rows. It runs on the host for every pipeline, which is why they all give the same batches."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.replay.ingress import Rows
from mpstrain.replay.layout import DROPPED, GOES_ON
from mpstrain.replay.ring import Ring

Indices = NDArray[np.int64]

_MAX_REDRAWS = 1000


@dataclass(frozen=True)
class Sampling:
    gamma: float
    # At most this many steps are chained: fewer at an episode's end, a dropped row or the newest step.
    n_step: int = 1
    # A row's weight is max(age_floor, 1 - age / age_decay), with its age in vector steps. With None, sampling is
    # uniform.
    age_decay: int | None = None
    age_floor: float = 0.1


class Chains(NamedTuple):
    last: Indices
    # Its two columns are the discounted sum of rewards, and the last row's `alive` times gamma ** (n - 1).
    reward_and_alive: Rows


class Sampler:
    def __init__(self, ring: Ring, sampling: Sampling, seed: int) -> None:
        self._ring = ring
        self._sampling = sampling
        self._seed = seed
        self._weight_up_to_age = None
        if sampling.age_decay:
            weights = np.maximum(sampling.age_floor, 1 - np.arange(ring.capacity) / sampling.age_decay)
            self._weight_up_to_age = np.cumsum(weights)

    def pick(self, count: int, iteration: int) -> Indices:
        """Returns indices into `ring.rows`, which depend on the seed, the iteration and the ring alone."""
        ring, random = self._ring, np.random.default_rng((self._seed, iteration))
        picks = self._draw(random, count)
        if not ring.ever_dropped:
            return picks
        unchecked = np.arange(count)
        for _ in range(_MAX_REDRAWS):
            unchecked = unchecked[ring.rows[picks[unchecked], ring.layout.status] == DROPPED]
            if not unchecked.size:
                return picks
            picks[unchecked] = self._draw(random, unchecked.size)
        raise MpstrainError(
            Reason.NON_FINITE, "almost no transition in replay is finite. Look for NaN in the task's results."
        )

    def chain(self, first: Indices) -> Chains | None:
        """Follows each row through its environment's later steps. Returns None where `n_step` is 1."""
        ring, layout, gamma = self._ring, self._ring.layout, self._sampling.gamma
        if self._sampling.n_step == 1:
            return None
        scalars = ring.rows[:, layout.reward : layout.status + 1]
        age = (ring.written - 1 - first // ring.num_envs) % ring.capacity
        last, totals = first.copy(), scalars[first]
        going = np.arange(len(first))
        for ahead in range(1, self._sampling.n_step):
            going = going[(totals[going, 2] == GOES_ON) & (age[going] >= ahead)]
            following = (last[going] + ring.num_envs) % len(ring.rows)
            found = scalars[following]
            kept = found[:, 2] != DROPPED
            going, found = going[kept], found[kept]
            last[going] = following[kept]
            found[:, :2] *= gamma**ahead
            found[:, 0] += totals[going, 0]
            totals[going] = found
        return Chains(last, totals[:, :2])

    def _draw(self, random: np.random.Generator, count: int) -> Indices:
        ring = self._ring
        if self._weight_up_to_age is None:
            return random.integers(ring.filled * ring.num_envs, size=count)
        weights = self._weight_up_to_age[: ring.filled]
        age = np.searchsorted(weights, random.random(count) * weights[-1])
        step = (ring.written - 1 - age) % ring.capacity
        picks: Indices = step * ring.num_envs + random.integers(ring.num_envs, size=count)
        return picks
