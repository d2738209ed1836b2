"""Queues the runs that need a pass.

A run waits in the queue once however many events name it, and is with one worker at a time. A run that is added while
a worker has it gets another pass afterwards, since that worker may have looked too early.
"""

import asyncio
import random

from mpstrain_operator.objects import Key

_BASE_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 30.0


class WorkQueue:
    """Hands out runs in the order of their arrival. Each `take` must be answered by `done` or `failed`."""

    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._waiting: set[Key] = set()
        self._in_progress: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures: dict[Key, int] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, key: Key) -> None:
        if key not in self._waiting and key not in self._in_progress:
            self._ready.put_nowait(key)
        self._waiting.add(key)

    async def take(self) -> Key:
        """Waits for the next run, and cancels its timer, since the coming pass decides anew when it is due."""
        key = await self._ready.get()
        self._waiting.remove(key)
        self._in_progress.add(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        return key

    def done(self, key: Key, requeue_after: float | None) -> None:
        """Ends a pass that worked. The run comes back after `requeue_after` seconds, unless that is None."""
        self._failures.pop(key, None)
        self._release(key, requeue_after)

    def failed(self, key: Key) -> None:
        """Ends a pass that failed. The run comes back after a jittered delay that doubles with each failure."""
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        backoff = min(_BASE_BACKOFF_S * 2 ** min(failures, 16), _MAX_BACKOFF_S)
        self._release(key, backoff * random.uniform(0.5, 1))

    def _release(self, key: Key, requeue_after: float | None) -> None:
        self._in_progress.remove(key)
        if key in self._waiting:
            self._ready.put_nowait(key)
        elif requeue_after is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(requeue_after, self.add, key)
