"""`mpstrain-operator`: wires the parts together, and ends as soon as any one of them does."""

import argparse
import asyncio
import logging
import os
import signal
import sys
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
from aiohttp import web
from prometheus_client import generate_latest

from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.resource.status import Phase
from mpstrain_operator import metrics, settings
from mpstrain_operator.api import Api, ApiError
from mpstrain_operator.cache import Cache
from mpstrain_operator.events import Recorder
from mpstrain_operator.pulls import Pulls
from mpstrain_operator.queue import WorkQueue
from mpstrain_operator.reconciler import Reconciler
from mpstrain_operator.watches import Watches

log = logging.getLogger(__name__)


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs each CudaMpsTraining as a Job.")
    parser.add_argument("--settings", type=Path, required=True, help="the JSON file that the chart makes")
    parser.add_argument("--host", default="127.0.0.1", help="the address for /healthz, /readyz and /metrics")
    parser.add_argument("--port", type=int, default=8080)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)
    try:
        code = asyncio.run(_operate(settings.load(arguments.settings), arguments.host, arguments.port))
    except MpstrainError as error:
        log.error("%s", error)
        code = error.exit_code
    sys.exit(code)


async def _operate(chosen: settings.Settings, host: str, port: int) -> int:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    api, cache, queue = await Api.connect(os.environ.get("KUBECONFIG")), Cache(), WorkQueue()
    watches, recorder = Watches(api, cache, queue, chosen), Recorder(api, queue)
    await _serve(watches, cache, queue, host, port)
    # A plan needs a run's Job and pods too, and kopf would watch nothing if the CRD came after it.
    while not await watches.relist() and not stop.is_set():
        await asyncio.sleep(2)
    log.info("watching %s", ", ".join(chosen.namespaces) or "every namespace")

    async with aiohttp.ClientSession(auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()) as session:
        pulls = Pulls(session, queue, chosen.progress_seconds)
        reconciler = Reconciler(api, cache, pulls, recorder, chosen, lambda: datetime.now(UTC))
        parts = [watches.keep_listing(), recorder.keep_posting()]
        parts += [_work(queue, reconciler) for _ in range(chosen.workers)]
        # Last: kopf takes every task that is younger than itself for its own.
        parts.append(watches.watch(stop))
        ended, _ = await asyncio.wait(map(asyncio.create_task, parts), return_when=asyncio.FIRST_COMPLETED)
    await api.close()
    errors = [error for task in ended if (error := task.exception())]
    for error in errors:
        log.error("stopping, to be started afresh: %r", error)
    return 1 if errors else 0


async def _work(queue: WorkQueue, reconciler: Reconciler) -> None:
    while True:
        key = await queue.take()
        try:
            with metrics.PASSES.time():
                again_in = await reconciler.reconcile(key)
        except Exception as error:
            expected = isinstance(error, ApiError | aiohttp.ClientError | TimeoutError)
            log.warning("%s/%s: this pass failed, and is tried again: %r", *key, error, exc_info=not expected)
            metrics.FAILED_PASSES.inc()
            queue.failed(key)
        else:
            queue.done(key, again_in)
        # A pass that needs no request never yields by itself.
        await asyncio.sleep(0)


async def _serve(watches: Watches, cache: Cache, queue: WorkQueue, host: str, port: int) -> None:
    async def alive(_: web.Request) -> web.Response:
        # A restart cannot mend an API server that is down, and a stalled watch ends the process by itself.
        return web.Response(text="alive")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text="watching") if watches.healthy else web.Response(status=503, text="behind")

    async def measures(_: web.Request) -> web.Response:
        counts = cache.phases()
        for phase in Phase:
            metrics.RUNS.labels(phase).set(counts[phase])
        metrics.QUEUE_DEPTH.set(len(queue))
        metrics.WATCHES_HEALTHY.set(watches.healthy)
        return web.Response(body=generate_latest(), content_type="text/plain")

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready), web.get("/metrics", measures)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
