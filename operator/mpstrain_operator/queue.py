"""A work queue of keys: each waits in it once, and is with one worker at a time."""

import asyncio
import random

from mpstrain_operator.objects import Key

_FIRST_RETRY_S, _LAST_RETRY_S = 0.1, 30.0


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._busy: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures: dict[Key, int] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    def add(self, key: Key) -> None:
        if key not in self._wanted and key not in self._busy:
            self._ready.put_nowait(key)
        self._wanted.add(key)

    async def take(self) -> Key:
        key = await self._ready.get()
        self._wanted.remove(key)
        self._busy.add(key)
        if timer := self._timers.pop(key, None):
            timer.cancel()
        return key

    def done(self, key: Key, again_in: float | None) -> None:
        self._failures.pop(key, None)
        self._release(key, again_in)

    def failed(self, key: Key) -> None:
        count = self._failures[key] = self._failures.get(key, 0) + 1
        self._release(key, min(_FIRST_RETRY_S * 2 ** min(count, 16), _LAST_RETRY_S) * random.uniform(0.5, 1))

    def _release(self, key: Key, again_in: float | None) -> None:
        self._busy.remove(key)
        if key in self._wanted:
            self._ready.put_nowait(key)
        elif again_in is not None:
            self._timers[key] = asyncio.get_running_loop().call_later(again_in, self.add, key)
