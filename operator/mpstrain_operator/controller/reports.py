"""Asks running trainers for their reports, which give a run's progress and evidence before its pod has ended.

Each trainer is asked by a task of its own, outside the passes, so that a slow or hostile pod delays nothing.
"""

import asyncio
import time
from typing import NamedTuple

import aiohttp

from mpstrain_operator.controller import metrics
from mpstrain_operator.controller.queue import WorkQueue
from mpstrain_operator.objects import REPORT_PORT, Key
from mpstrain_operator.plan.pods import MAX_REPORT_BYTES

_TIMEOUT_S = 5


class _Pull(NamedTuple):
    address: str
    token: str
    task: asyncio.Task[None]


class ReportPuller:
    """Keeps each trainer's latest report, and queues its run whenever that report changes."""

    def __init__(self, session: aiohttp.ClientSession, queue: WorkQueue, interval: float) -> None:
        self._session, self._queue, self._interval = session, queue, interval
        self._pulls: dict[Key, _Pull] = {}
        self._latest: dict[Key, bytes] = {}

    def latest(self, key: Key) -> bytes | None:
        return self._latest.get(key)

    def follow(self, key: Key, address: str | None, token: str = "") -> None:
        """Pulls the run's reports from this IP address from now on, or stops pulling them if it is None."""
        if key in self._pulls and (self._pulls[key].address, self._pulls[key].token) != (address, token):
            self._pulls.pop(key).task.cancel()
            self._latest.pop(key, None)
        if address and key not in self._pulls:
            self._pulls[key] = _Pull(address, token, asyncio.create_task(self._keep_pulling(key, address, token)))

    async def _keep_pulling(self, key: Key, address: str, token: str) -> None:
        host = f"[{address}]" if ":" in address else address
        while True:
            started = time.monotonic()
            try:
                report = await self._pull(f"http://{host}:{REPORT_PORT}/report", token)
            except Exception:
                metrics.FAILED_PULLS.inc()
            else:
                if report != self._latest.get(key):
                    self._latest[key] = report
                    self._queue.add(key)
            await asyncio.sleep(self._interval - (time.monotonic() - started))

    async def _pull(self, url: str, token: str) -> bytes:
        """Reads one answer, and stops as soon as it is too long to be a report."""
        login = {"Authorization": f"Bearer {token}"}
        async with (
            asyncio.timeout(_TIMEOUT_S),
            self._session.get(url, headers=login, allow_redirects=False) as response,
        ):
            report = b""
            while len(report) <= MAX_REPORT_BYTES and (part := await response.content.read(MAX_REPORT_BYTES)):
                report += part
        return report
