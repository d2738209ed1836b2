"""The work queue, on a clock that jumps."""

import asyncio
import functools

import pytest

from mpstrain_operator.controller.queue import WorkQueue
from mpstrain_operator.objects import Key
from tests.operator.virtual_time import run_in_virtual_time

A, B = Key("lab", "a"), Key("lab", "b")


def in_virtual_time(test):
    @functools.wraps(test)
    def run():
        run_in_virtual_time(test())

    return run


async def next_within_an_hour(queue):
    """Returns the next key and the seconds until it came, or None."""
    loop = asyncio.get_running_loop()
    started = loop.time()
    try:
        return await asyncio.wait_for(queue.take(), 3600), loop.time() - started
    except TimeoutError:
        return None


@in_virtual_time
async def test_a_run_waits_once_however_often_it_is_added_and_keeps_its_place():
    queue = WorkQueue()
    for key in (A, B, A, A):
        queue.add(key)
    assert len(queue) == 2
    assert [await next_within_an_hour(queue) for _ in range(3)] == [(A, 0), (B, 0), None]


@in_virtual_time
async def test_a_run_that_is_added_during_its_pass_gets_another_only_afterwards():
    queue = WorkQueue()
    queue.add(A)
    await queue.take()
    queue.add(A)
    assert await next_within_an_hour(queue) is None
    queue.done(A, 100)
    assert await next_within_an_hour(queue) == (A, 0)
    queue.done(A, None)
    assert await next_within_an_hour(queue) is None


@in_virtual_time
async def test_a_run_comes_back_when_it_asked_to_unless_a_later_pass_says_otherwise():
    queue = WorkQueue()
    queue.add(A)
    queue.done(await queue.take(), 7)
    assert await next_within_an_hour(queue) == (A, 7)
    queue.done(A, 7)
    queue.add(A)
    queue.done(await queue.take(), None)
    assert await next_within_an_hour(queue) is None


@in_virtual_time
async def test_failures_back_off_up_to_a_limit_and_one_success_forgives_them():
    queue = WorkQueue()
    queue.add(A)
    await queue.take()
    for ceiling in (0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, *[30] * 1100):
        queue.failed(A)
        assert await next_within_an_hour(queue) == (A, pytest.approx(0.75 * ceiling, abs=0.2501 * ceiling))
    queue.done(A, 0)
    queue.failed(await queue.take())
    assert await next_within_an_hour(queue) == (A, pytest.approx(0.15, abs=0.0501))
