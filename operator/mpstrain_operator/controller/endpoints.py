"""Serves /healthz, /readyz and /metrics. kopf has a liveness endpoint too, but it knows nothing of the watches."""

from aiohttp import web
from prometheus_client import generate_latest

from mpstrain.contract.resource.status import Phase
from mpstrain_operator.controller import metrics
from mpstrain_operator.controller.cache import Cache
from mpstrain_operator.controller.informer import Informer
from mpstrain_operator.controller.queue import WorkQueue
from mpstrain_operator.controller.run_metrics import ActiveRuns


async def start_serving(informer: Informer, cache: Cache, queue: WorkQueue, host: str, port: int) -> None:
    """Returns once the port is open. The endpoints are served for as long as the event loop runs."""

    async def liveness(_: web.Request) -> web.Response:
        # A restart cannot mend an API server that is down, and a stalled watch ends the process by itself.
        return web.Response(text="alive")

    async def readiness(_: web.Request) -> web.Response:
        return web.Response(text="watching") if informer.healthy else web.Response(status=503, text="behind")

    async def scrape(_: web.Request) -> web.Response:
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
    await web.TCPSite(runner, host, port).start()
