"""What one tick of replay costs: add the new rows, gather a batch, and have it ready on the device."""

import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import get_args

import numpy as np
import torch

from mpstrain.contract.config import Pipeline as PipelineName
from mpstrain.contract.keys import invalid
from mpstrain.env import EnvSpec
from mpstrain.replay.ingress import Rows
from mpstrain.replay.layout import RowLayout
from mpstrain.replay.pipelines import Pipeline, Shape, open_pipeline
from mpstrain.replay.sampler import Sampling
from mpstrain.runtime.torch_devices import use_device

# The rows of g1_walk_flat.
_SPEC = EnvSpec(obs_dim=98, critic_obs_dim=101, action_low=[-1] * 29, action_high=[1] * 29)
_WARM_UP = 5


def measure(device_name: str, rows: int, sampled: int, new: int, ticks: int) -> dict[str, object]:
    if rows < new:
        raise invalid(f"--rows {rows} cannot hold the {new} of one tick. Raise it.")
    device, layout = use_device(device_name, threads=1), RowLayout(_SPEC)
    shape = Shape(layout, new, rows // new, 1, sampled)
    chunk = np.random.default_rng(0).random(shape.chunk, np.float32)
    source, target = torch.ones(sampled, layout.width), torch.ones(sampled, layout.width, device=device)
    figures = {"copy_ms": _median_ms(lambda _: target.copy_(source)[-1, -1].item(), ticks)}
    for name in get_args(PipelineName):
        with contextlib.closing(open_pipeline(name, shape, Sampling(0.99), 0, device)) as pipeline:
            for _ in range(shape.capacity):
                pipeline.commit(chunk)
            figures[f"{name}_ms"] = _median_ms(partial(_tick, pipeline, chunk), ticks)
        figures[f"{name}_over_copy"] = figures[f"{name}_ms"] / figures["copy_ms"]
        del pipeline
    return {
        "device": str(device),
        "rows": shape.capacity * new,
        "ring_gib": shape.ring_bytes / 2**30,
        **figures,
    }


def _tick(pipeline: Pipeline, chunk: Rows, iteration: int) -> None:
    pipeline.commit(chunk)
    pipeline.prefetch(iteration)
    pipeline.take()


def _median_ms(work: Callable[[int], object], ticks: int) -> float:
    times = []
    for tick in range(_WARM_UP + ticks):
        started = time.perf_counter()
        work(tick)
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[_WARM_UP:])
