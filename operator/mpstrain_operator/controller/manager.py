"""Wires the controller's parts together, serves its health and metrics, and stops all parts as soon as one ends.

An operator that had lost its watches or its workers would look alive and do nothing, so it exits and is restarted. kopf
has a liveness endpoint too, but it knows nothing of the watches.
"""

import asyncio
import contextlib
import hmac
import logging
from collections.abc import Coroutine
from datetime import UTC, datetime
from typing import NamedTuple

import aiohttp
from aiohttp import web
from prometheus_client import generate_latest

from mpstrain.api.status import Phase
from mpstrain_operator.controller import metrics
from mpstrain_operator.controller.api import Api, ApiError
from mpstrain_operator.controller.cache import Cache
from mpstrain_operator.controller.events import EventRecorder
from mpstrain_operator.controller.informer import Informer, Watches
from mpstrain_operator.controller.ledger import Ledger
from mpstrain_operator.controller.metrics import ActiveRuns
from mpstrain_operator.controller.queue import WorkQueue
from mpstrain_operator.controller.reconciler import Reconciler
from mpstrain_operator.controller.reports import ReportPuller
from mpstrain_operator.settings import Settings

log = logging.getLogger(__name__)

_LAST_WRITE_S = 2


class Endpoint(NamedTuple):
    host: str
    port: int
    # The metrics name every namespace's runs, so only a caller that sends this gets them.
    token: str


async def operate(settings: Settings, kubeconfig: str | None, endpoint: Endpoint, stop: asyncio.Event) -> int:
    """Runs the controller until `stop` is set or a part fails, and returns the process's exit code."""
    api, cache, queue = await Api.connect(kubeconfig), Cache(), WorkQueue()
    informer, events = Informer(api, cache, queue, settings), EventRecorder(api, queue)
    await start_serving(informer, cache, queue, endpoint)
    # A plan needs a run's Job and pods too, and kopf would watch nothing if the CRD came after it.
    while not await informer.relist() and not stop.is_set():
        await asyncio.sleep(2)
    log.info("watching %s", ", ".join(settings.namespaces) or "every namespace")

    async with aiohttp.ClientSession(auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()) as session:
        reports = ReportPuller(session, queue, settings.progress_seconds)
        reconciler = Reconciler(api, cache, reports, events, settings, _now)
        ledger = Ledger(api, cache, settings, _now, informer.refused)
        parts = [informer.keep_listing(), events.keep_posting(), ledger.keep_writing()]
        parts += [keep_working(queue, reconciler) for _ in range(settings.workers)]
        errors = await _run_together(parts, Watches(api, informer, settings.namespaces), stop)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(ledger.write(), _LAST_WRITE_S)
    await api.close()
    for error in errors:
        log.error("stopping, to be started afresh: %r", error)
    return 1 if errors else 0


def _now() -> datetime:
    return datetime.now(UTC)


async def _run_together(
    parts: list[Coroutine[None, None, None]], watches: Watches, stop: asyncio.Event
) -> list[Exception]:
    """Runs until `stop` is set or anything ends. Once everything has ended, it returns what went wrong."""
    tasks = [asyncio.create_task(part) for part in (*parts, stop.wait())]
    # The watches start last, because kopf takes every task that is younger than itself for its own.
    watching = asyncio.create_task(watches.watch(stop))
    await asyncio.wait([*tasks, watching], return_when=asyncio.FIRST_COMPLETED)
    stop.set()
    for task in tasks:
        task.cancel()
    results = await asyncio.gather(*tasks, watching, return_exceptions=True)
    return [result for result in results if isinstance(result, Exception)]


async def keep_working(queue: WorkQueue, reconciler: Reconciler) -> None:
    while True:
        await reconcile_next(queue, reconciler)
        # A pass that needs no request never yields to the other tasks by itself.
        await asyncio.sleep(0)


async def reconcile_next(queue: WorkQueue, reconciler: Reconciler) -> None:
    """Waits for a run, gives it one pass, and hands it back to the queue."""
    key = await queue.take()
    try:
        with metrics.PASSES.time():
            requeue_after = await reconciler.reconcile(key)
    except Exception as error:
        expected = isinstance(error, ApiError | aiohttp.ClientError | TimeoutError)
        log.warning("%s/%s: this pass failed, and is tried again: %r", *key, error, exc_info=not expected)
        metrics.FAILED_PASSES.inc()
        queue.failed(key)
    else:
        queue.done(key, requeue_after)


async def start_serving(informer: Informer, cache: Cache, queue: WorkQueue, endpoint: Endpoint) -> None:
    """Returns once the port is open. The endpoints are served for as long as the event loop runs."""

    async def liveness(_: web.Request) -> web.Response:
        # A restart cannot mend an API server that is down, and a stalled watch ends the process by itself.
        return web.Response(text="alive")

    async def readiness(_: web.Request) -> web.Response:
        return web.Response(text="watching") if informer.healthy else web.Response(status=503, text="behind")

    async def scrape(request: web.Request) -> web.Response:
        if not hmac.compare_digest(request.query.get("token", "").encode(), endpoint.token.encode()):
            return web.Response(status=401, text="add ?token=UID, with the UID of the operator's pod")
        counts = cache.count_phases()
        for phase in Phase:
            metrics.RUNS.labels(phase).set(counts[phase])
        metrics.QUEUE_DEPTH.set(len(queue))
        metrics.WATCHES_HEALTHY.set(informer.healthy)
        return web.Response(body=generate_latest() + generate_latest(ActiveRuns(cache)), content_type="text/plain")

    app = web.Application()
    app.add_routes([web.get("/healthz", liveness), web.get("/readyz", readiness), web.get("/metrics", scrape)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, endpoint.host, endpoint.port).start()
