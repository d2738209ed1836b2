"""Measures what one tick of replay costs: adding the new rows, gathering a batch, and having it ready on the device."""

import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import get_args

import numpy as np
import torch

from mpstrain.config.keys import invalid
from mpstrain.config.schema import Pipeline as PipelineName
from mpstrain.cuda.device import use_device
from mpstrain.env import EnvSpec
from mpstrain.replay.ingress import Rows
from mpstrain.replay.layout import RowLayout
from mpstrain.replay.memory import Shape
from mpstrain.replay.pipelines import Pipeline, open_pipeline
from mpstrain.replay.ring import Sampling

# These sizes give rows of 430 floats, which is about what a walking humanoid needs.
_SPEC = EnvSpec(obs_dim=98, critic_obs_dim=101, action_low=[-1] * 29, action_high=[1] * 29)
_WARM_UP = 5

# A piece of work is called with the number of the tick.
Work = Callable[[int], object]


def measure(device_name: str, rows: int, sampled: int, new: int, ticks: int) -> dict[str, object]:
    if rows < new:
        raise invalid(f"--rows {rows} cannot hold the {new} of one tick. Raise it.")
    device, layout = use_device(device_name, threads=1), RowLayout(_SPEC)
    shape = Shape(layout, new, rows // new, 1, sampled)
    chunk = np.random.default_rng(0).random(shape.chunk, np.float32)
    source, target = torch.ones(sampled, layout.width), torch.ones(sampled, layout.width, device=device)
    metrics = _median_ms({"copy": lambda _: target.copy_(source)}, ticks, device)
    for name in get_args(PipelineName):
        with contextlib.closing(open_pipeline(name, shape, Sampling(0.99), 0, device)) as pipeline:
            for _ in range(shape.capacity):
                pipeline.commit(chunk)
            metrics |= _median_ms({name: partial(_tick, pipeline, chunk)}, ticks, device)
            metrics[f"{name}_over_copy"] = metrics[f"{name}_ms"] / metrics["copy_ms"]
            metrics |= _median_ms(_operations(pipeline, chunk), ticks, device)
        del pipeline
    return {
        "device": str(device),
        "rows": shape.capacity * new,
        "ring_gib": shape.ring_bytes / 2**30,
        **metrics,
    }


def _tick(pipeline: Pipeline, chunk: Rows, iteration: int) -> None:
    pipeline.commit(chunk)
    pipeline.prefetch(iteration)
    pipeline.take()()


def _operations(pipeline: Pipeline, chunk: Rows) -> dict[str, Work]:
    """Returns the parts of a tick, to be timed one by one. Training overlaps them with its updates."""
    parts: dict[str, Work] = {
        "store": lambda _: pipeline.commit(chunk),
        "sample": pipeline.sample,
        "upload": lambda _: pipeline.upload(),
        "gather": lambda _: pipeline.gather(),
    }
    return {f"{pipeline.name}_{part}": work for part, work in parts.items()}


def _median_ms(works: dict[str, Work], ticks: int, device: torch.device) -> dict[str, float]:
    """Returns the median time of each piece of work. They take turns, and each is timed until the device is done."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for tick in range(_WARM_UP + ticks):
        for name, work in works.items():
            started = time.perf_counter()
            work(tick)
            torch.get_device_module(device).synchronize()
            times[name].append(time.perf_counter() - started)
    return {f"{name}_ms": 1000 * statistics.median(seconds[_WARM_UP:]) for name, seconds in times.items()}
