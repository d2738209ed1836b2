"""Joins the queue to the reconciler, so that a pass that fails is tried again and never stops the operator."""

import asyncio
import logging

import aiohttp

from mpstrain_operator.controller import metrics
from mpstrain_operator.controller.api import ApiError
from mpstrain_operator.controller.queue import WorkQueue
from mpstrain_operator.controller.reconciler import Reconciler

log = logging.getLogger(__name__)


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
