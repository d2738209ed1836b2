"""Pulling live reports, against a stand-in for the HTTP session and on a clock that jumps."""

import asyncio
import contextlib
from types import SimpleNamespace

from mpstrain_operator.controller.queue import WorkQueue
from mpstrain_operator.controller.reports import ReportPuller
from mpstrain_operator.plan.pods import MAX_REPORT_BYTES
from tests.operator.virtual_time import run_in_virtual_time
from tests.operator.world import KEY


class StandInSession:
    """Answers each request with `body`. While that is None, the trainer hangs."""

    def __init__(self, body):
        self.body, self.urls = body, []

    @contextlib.asynccontextmanager
    async def get(self, url, headers, allow_redirects):
        assert not allow_redirects
        self.urls.append(url)
        content = asyncio.StreamReader()
        if self.body is not None:
            content.feed_data(self.body)
            content.feed_eof()
        yield SimpleNamespace(content=content)


def test_only_a_changed_report_queues_its_run_and_a_hang_loses_nothing():
    async def scenario():
        session, queue = StandInSession(b"first"), WorkQueue()
        puller = ReportPuller(session, queue, 10)
        puller.follow(KEY, "127.0.0.1")
        for body, latest, queued in (
            (b"first", b"first", 1),
            (b"first", b"first", 0),
            (None, b"first", 0),
            (b"2", b"2", 1),
        ):
            session.body = body
            await asyncio.sleep(30)
            assert (puller.latest(KEY), len(queue)) == (latest, queued)
            if queued:
                queue.done(await queue.take(), None)

    run_in_virtual_time(scenario())


def test_a_new_address_forgets_the_old_pods_report_and_no_address_stops_the_pulls():
    async def scenario():
        session = StandInSession(b"x" * 100 * MAX_REPORT_BYTES)
        puller = ReportPuller(session, WorkQueue(), 10)
        for address in ("127.0.0.1", "::1"):
            puller.follow(KEY, address)
            assert puller.latest(KEY) is None
            await asyncio.sleep(1)
            assert MAX_REPORT_BYTES < len(puller.latest(KEY)) <= 2 * MAX_REPORT_BYTES
        puller.follow(KEY, None)
        await asyncio.sleep(100)
        assert session.urls == ["http://127.0.0.1:8780/report", "http://[::1]:8780/report"]

    run_in_virtual_time(scenario())
