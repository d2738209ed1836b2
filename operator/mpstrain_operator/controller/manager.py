"""Wires the controller's parts together, and stops them all as soon as any one of them ends.

An operator that had lost its watches or its workers would look alive and do nothing, so it exits and is restarted.
"""

import asyncio
import logging
from collections.abc import Coroutine
from datetime import UTC, datetime

import aiohttp

from mpstrain_operator.controller.api import Api
from mpstrain_operator.controller.cache import Cache
from mpstrain_operator.controller.endpoints import start_serving
from mpstrain_operator.controller.events import EventRecorder
from mpstrain_operator.controller.informer import Informer
from mpstrain_operator.controller.queue import WorkQueue
from mpstrain_operator.controller.reconciler import Reconciler
from mpstrain_operator.controller.reports import ReportPuller
from mpstrain_operator.controller.watches import Watches
from mpstrain_operator.controller.worker import keep_working
from mpstrain_operator.settings import Settings

log = logging.getLogger(__name__)


async def operate(settings: Settings, kubeconfig: str | None, host: str, port: int, stop: asyncio.Event) -> int:
    """Runs the controller until `stop` is set or a part fails, and returns the process's exit code."""
    api, cache, queue = await Api.connect(kubeconfig), Cache(), WorkQueue()
    informer, events = Informer(api, cache, queue, settings), EventRecorder(api, queue)
    await start_serving(informer, cache, queue, host, port)
    # A plan needs a run's Job and pods too, and kopf would watch nothing if the CRD came after it.
    while not await informer.relist() and not stop.is_set():
        await asyncio.sleep(2)
    log.info("watching %s", ", ".join(settings.namespaces) or "every namespace")

    async with aiohttp.ClientSession(auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()) as session:
        reports = ReportPuller(session, queue, settings.progress_seconds)
        reconciler = Reconciler(api, cache, reports, events, settings, lambda: datetime.now(UTC))
        parts = [informer.keep_listing(), events.keep_posting()]
        parts += [keep_working(queue, reconciler) for _ in range(settings.workers)]
        errors = await _run_together(parts, Watches(api, informer, settings.namespaces), stop)
    await api.close()
    for error in errors:
        log.error("stopping, to be started afresh: %r", error)
    return 1 if errors else 0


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
