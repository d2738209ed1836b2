"""Asks running trainers for their reports, beside the passes: a slow or hostile pod delays nothing."""

import asyncio
import time

import aiohttp

from mpstrain_operator import metrics
from mpstrain_operator.objects import REPORT_PORT, Key
from mpstrain_operator.plan.pods import MAX_REPORT_BYTES
from mpstrain_operator.queue import WorkQueue

_TIMEOUT_S = 5


class Pulls:
    def __init__(self, session: aiohttp.ClientSession, queue: WorkQueue, interval: float) -> None:
        self._session, self._queue, self._interval = session, queue, interval
        self._loops: dict[Key, tuple[str, asyncio.Task[None]]] = {}
        self._latest: dict[Key, bytes] = {}

    def latest(self, key: Key) -> bytes | None:
        return self._latest.get(key)

    def follow(self, key: Key, address: str | None) -> None:
        """From now on, pull from there; or from nowhere."""
        if key in self._loops and self._loops[key][0] != address:
            self._loops.pop(key)[1].cancel()
            self._latest.pop(key, None)
        if address and key not in self._loops:
            self._loops[key] = address, asyncio.create_task(self._keep_pulling(key, address))

    async def _keep_pulling(self, key: Key, address: str) -> None:
        url = f"http://{f'[{address}]' if ':' in address else address}:{REPORT_PORT}/report"
        while True:
            started = time.monotonic()
            try:
                async with (
                    asyncio.timeout(_TIMEOUT_S),
                    self._session.get(url, allow_redirects=False) as response,
                ):
                    report = b""
                    while len(report) <= MAX_REPORT_BYTES and (part := await response.content.read(MAX_REPORT_BYTES)):
                        report += part
                if report != self._latest.get(key):
                    self._latest[key] = report
                    self._queue.add(key)
            except Exception:
                metrics.FAILED_PULLS.inc()
            await asyncio.sleep(self._interval - (time.monotonic() - started))
