"""Chunks of steps pass from the collector to the learner through a few slots in shared memory."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from mpstrain.api.report import ReplayIngress

Rows = NDArray[np.float32]

SLOTS = 2
_HEADER_BYTES = 64
_BEGUN, _PUBLISHED, _RELEASED = range(3)


class Ingress:
    """Serves one writer and one reader. Each counter has one owner, and a slot changes hands only when done with."""

    def __init__(self, memory: memoryview, shape: tuple[int, int, int]) -> None:
        self._counters = np.frombuffer(memory, np.int64, 3)
        floats = np.frombuffer(memory, np.float32, SLOTS * math.prod(shape), _HEADER_BYTES)
        self._slots = floats.reshape(SLOTS, *shape)

    @staticmethod
    def size(shape: tuple[int, int, int]) -> int:
        return _HEADER_BYTES + SLOTS * math.prod(shape) * 4

    def start_at(self, sequence: int) -> None:
        self._counters[:] = sequence

    @property
    def occupancy(self) -> int:
        return int(self._counters[_PUBLISHED] - self._counters[_RELEASED])

    @contextmanager
    def writing(self) -> Iterator[Rows]:
        """Yields the next slot, and publishes it if the block ends without an error. Waits while all slots are full."""
        while self.occupancy == SLOTS:
            time.sleep(0.001)
        self._counters[_BEGUN] += 1
        yield self._slots[self._counters[_PUBLISHED] % SLOTS]
        self._counters[_PUBLISHED] += 1

    @contextmanager
    def reading(self) -> Iterator[Rows]:
        """Yields the oldest chunk, and releases it if the block ends without an error."""
        if not self.occupancy:
            raise LookupError("no chunk has been published")
        yield self._slots[self._counters[_RELEASED] % SLOTS]
        self._counters[_RELEASED] += 1

    def evidence(self, pipeline: str, *, closed: bool) -> ReplayIngress:
        """Returns the counters. With `closed`, both sides have stopped, so what is still on its way was lost."""
        begun, published, released = self._counters.tolist()
        return ReplayIngress(
            pipeline=pipeline,
            published_sequence=published,
            release_sequence=released,
            occupancy=published - released,
            dropped_batches=published - released if closed else 0,
            early_returns=begun - published if closed else 0,
        )
