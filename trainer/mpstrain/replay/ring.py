"""The ring is the learner's own store of recent steps, in host memory, and the sampler chooses rows from it.

Whatever a device holds is a copy of the ring. The sampler runs on the host for every pipeline, which is why they all
give the same batches.
"""

import math
import mmap
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.replay.ingress import Rows
from mpstrain.replay.layout import DROPPED, ENDED, GOES_ON, RowLayout

Indices = NDArray[np.int64]

_MAX_REDRAWS = 1000


class Ring:
    """Vector step `t` lies at `steps[t % capacity]`, with one row for each environment."""

    def __init__(self, layout: RowLayout, capacity: int, num_envs: int) -> None:
        self.layout = layout
        self.capacity = capacity
        self.num_envs = num_envs
        self.steps = _zeros_on_own_pages(capacity, num_envs, layout.width)
        self.rows = self.steps.reshape(-1, layout.width)
        self.written = 0
        self.ever_dropped = False
        self._frozen: FrozenRing | None = None

    @property
    def filled(self) -> int:
        return min(self.written, self.capacity)

    def append(self, chunk: Rows) -> None:
        for step in chunk:
            place = self.written % self.capacity
            if self._frozen:
                self._frozen.rescue(place)
            self.steps[place] = step
            self.written += 1
        self._note_dropped(chunk)

    def memory(self, steps: int) -> memoryview:
        """Returns the bytes of the first `steps` places, for a checkpoint to write or fill without a copy."""
        return self.steps[:steps].reshape(-1).view(np.uint8).data

    def freeze(self) -> "FrozenRing":
        """Returns the filled places as they are now, for another thread to read while appends go on."""
        self._frozen = FrozenRing(self.steps[: self.filled])
        return self._frozen

    def restored(self, written: int) -> None:
        self.written = written
        self._note_dropped(self.steps[: self.filled])

    def cut_episodes(self) -> None:
        """Keeps n-step returns from running on into episodes that were restarted."""
        status = self.steps[(self.written - 1) % self.capacity, :, self.layout.status]
        np.maximum(status, ENDED, out=status)

    def _note_dropped(self, steps: Rows) -> None:
        self.ever_dropped = self.ever_dropped or bool((steps[..., self.layout.status] == DROPPED).any())


class FrozenRing:
    """Copies a place only as it is read, or just before it is overwritten. So freezing takes no time.

    If the reader is slow, the copies grow to the size of the ring.
    """

    def __init__(self, steps: Rows) -> None:
        self._steps = steps
        self._unread = range(len(steps))
        self._rescued: dict[int, Rows] = {}
        self._lock = threading.Lock()
        # The ring's appends have spent this long on copies.
        self.held_up_s = 0.0

    def rescue(self, place: int) -> None:
        started = time.monotonic()
        self._copy(place)
        self.held_up_s += time.monotonic() - started

    def _copy(self, place: int) -> None:
        with self._lock:
            if place in self._unread and place not in self._rescued:
                self._rescued[place] = self._steps[place].copy()

    def __iter__(self) -> Iterator[memoryview]:
        """Yields the bytes of each place in turn. A frozen ring can be read only once."""
        for place in self._unread:
            self._copy(place)
            with self._lock:
                step, self._unread = self._rescued.pop(place), self._unread[1:]
            yield step.reshape(-1).view(np.uint8).data

    def close(self) -> None:
        with self._lock:
            self._unread = range(0)
            self._rescued.clear()


def _zeros_on_own_pages(*shape: int) -> Rows:
    """Returns zeros that share no page with other data, so that they can be pinned without touching any.

    They come from numpy because it asks for huge pages, which speed up a random gather.
    """
    size = 4 * math.prod(shape)
    memory = np.zeros(size + 2 * mmap.PAGESIZE, np.uint8)
    start = -memory.ctypes.data % mmap.PAGESIZE
    return memory[start : start + size].view(np.float32).reshape(shape)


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
