"""The simulated GPU does its work as late as CUDA allows, so each missing wait spoils a batch."""

import pytest
import torch

from mpstrain.replay import streams
from mpstrain.replay.layout import GOES_ON
from mpstrain.replay.memory import Shape
from mpstrain.replay.pipelines import open_pipeline
from mpstrain.replay.ring import Sampling
from tests.algorithms.agents import LAYOUT, rows
from tests.testbed.drivers import counts

SHAPE, GPU = Shape(LAYOUT, 4, 3, 2, 16), torch.device("cuda", 0)


def batches(name, device):
    """As a learner that never waits for its GPU would see them."""
    pipeline, seen = open_pipeline(name, SHAPE, Sampling(0.9, 3), 0, device), []
    for iteration in range(8):
        chunk = rows(8, seed=iteration).view(SHAPE.chunk).numpy()
        chunk[..., LAYOUT.status] = GOES_ON
        pipeline.commit(chunk)
        pipeline.prefetch(iteration)
        seen.append(pipeline.take()().clone())
    found = torch.stack(seen).cpu()
    pipeline.close()
    return found


@pytest.mark.parametrize("name", ["cpu_pinned_double_buffer", "gpu_resident"])
def test_the_gpu_gets_the_batches_that_the_cpu_would(name):
    assert torch.equal(batches(name, GPU), batches(name, torch.device("cpu")))


@pytest.mark.parametrize(
    ("name", "owner", "wait"),
    [
        ("cpu_pinned_double_buffer", streams.SideStream, "fence"),
        ("cpu_pinned_double_buffer", torch.cuda.Stream, "synchronize"),
        ("gpu_resident", streams.MainStream, "wait"),
    ],
)
def test_without_any_one_of_its_waits_it_does_not(name, owner, wait, monkeypatch):
    monkeypatch.setattr(owner, wait, lambda _: None)
    assert not torch.equal(batches(name, GPU), batches(name, torch.device("cpu")))
    torch.cuda.synchronize()


def test_the_resident_pipeline_uploads_from_the_ring_itself_and_only_what_is_new():
    pipeline = open_pipeline("gpu_resident", SHAPE, Sampling(0.9), 0, GPU)
    chunk = torch.zeros(SHAPE.chunk).numpy()
    for iteration in range(4):
        with counts.of_this_process() as used:
            pipeline.commit(chunk)
            pipeline.prefetch(iteration)
        assert used["uploaded_bytes"] == chunk.nbytes + 8 * SHAPE.batch_rows
    assert torch.from_numpy(pipeline.ring.steps).is_pinned()
    pipeline.close()
