import contextlib
import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpstrain.host import shared_memory
from mpstrain.host.process import Worker
from mpstrain.replay.ingress import SLOTS, Ingress

SHAPE = (2, 64, 64)


@given(st.lists(st.sampled_from(["write", "failed write", "read", "failed read"]), max_size=30))
def test_the_ingress_is_a_queue_of_whole_chunks(actions):
    ingress, queue, published, abandoned = Ingress(memoryview(bytearray(Ingress.size(SHAPE))), SHAPE), [], 0, 0
    for number, action in enumerate(actions):
        # Otherwise a write to an ingress that is wrongly full would wait for ever.
        assert ingress.occupancy == len(queue)
        with contextlib.suppress(ZeroDivisionError):
            if "write" in action and len(queue) < SLOTS:
                with ingress.writing() as slot:
                    slot[0] = number
                    if "failed" in action:
                        abandoned += 1
                        raise ZeroDivisionError
                    slot[1] = number
                queue.append(number)
                published += 1
            elif "read" in action and queue:
                with ingress.reading() as slot:
                    assert (slot == queue[0]).all()
                    if "failed" in action:
                        raise ZeroDivisionError
                queue.pop(0)
            elif "read" in action:
                with pytest.raises(LookupError), ingress.reading():
                    pass
    seen = ingress.evidence("any", closed=True)
    assert (seen.published_sequence, seen.release_sequence) == (published, published - len(queue))
    assert (seen.occupancy, seen.dropped_batches, seen.early_returns) == (len(queue), len(queue), abandoned)


def write_numbers(descriptor, count):
    ingress = Ingress(memoryview(shared_memory.attach(descriptor, Ingress.size(SHAPE))), SHAPE)
    for number in range(count):
        with ingress.writing() as slot:
            slot[:] = number


def test_a_full_ingress_holds_back_a_writer_in_another_process():
    descriptor = shared_memory.create()
    ingress = Ingress(memoryview(shared_memory.attach(descriptor, Ingress.size(SHAPE))), SHAPE)
    writer = Worker(pass_fds=(descriptor,))
    writing = writer.submit(write_numbers, descriptor, 200)
    for number in range(200):
        while ingress.occupancy < min(SLOTS, 200 - number):
            time.sleep(0.001)
        with ingress.reading() as slot:
            assert (slot == number).all()
            assert ingress.occupancy <= SLOTS
    writing.result(60)
    assert writer.close()
    os.close(descriptor)
