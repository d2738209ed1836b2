"""The ring is the learner's own store of recent steps, in host memory. Whatever a device holds is a copy of it."""

import math
import mmap
import threading
import time
from collections.abc import Iterator

import numpy as np

from mpstrain.replay.ingress import Rows
from mpstrain.replay.layout import DROPPED, ENDED, RowLayout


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
