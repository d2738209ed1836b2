"""Memory and checkpoints at the reference shape: 1,048,576 rows of 430 floats, 32,768 sampled, 2,048 new."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

from mpstrain.env import Environment, EnvSpec, Observation, Step
from mpstrain.run import checkpoints
from tests.programs import started, training

RING_BYTES = 1_048_576 * 430 * 4
REFERENCE = {
    "algo.num_envs": 2048,
    "algo.replay_buffer_n": 512,
    "algo.batch_size": 8192,
    "algo.updates_per_step": 4,
    "algo.learning_starts": 512,
    "algo.max_iterations": 516,
    "algo.algo_params.actor_layers": [512, 256, 128],
    "algo.algo_params.critic_layers": [768, 384, 192],
    "training.device": "cpu",
}


class Shapes(Environment):
    """The G1's sizes and no physics, which would take minutes to fill the ring."""

    spec = EnvSpec(obs_dim=98, critic_obs_dim=101, action_low=[-1] * 29, action_high=[1] * 29)

    def __init__(self, context):
        self.worlds = context.num_envs

    def reset(self, mask):
        return Observation(torch.rand(self.worlds, 98), torch.rand(self.worlds, 101))

    def step(self, action):
        never = torch.zeros(self.worlds, dtype=torch.bool)
        return Step(observation=self.reset(None), reward=action[:, 0], terminated=never, truncated=never)


def footprint():
    """The peak of a whole FastSAC run, its updates and its last checkpoint included."""
    figures = {}
    for pipeline, copies in (("cpu_pinned_double_buffer", 1), ("gpu_resident", 2)):
        with tempfile.TemporaryDirectory(dir="runs") as run:
            words = training(run, REFERENCE | {"training.replay_pipeline": pipeline}, f"{__name__}:Shapes", "fastsac")
            with started(*words, stderr=subprocess.DEVNULL) as trainer:
                peak, learner = 0, psutil.Process(trainer.pid)
                while trainer.poll() is None:
                    with contextlib.suppress(psutil.Error):
                        peak = max(
                            peak, sum(process.memory_full_info().pss for process in (learner, *learner.children()))
                        )
                    time.sleep(0.02)
            assert trainer.returncode == 0
        figures[pipeline] = {"peak_gib": peak / 2**30, "beyond_rings_gib": (peak - copies * RING_BYTES) / 2**30}
    return figures


def checkpoint():
    ring, times = (
        np.random.default_rng(0).random(RING_BYTES // 4, np.float32).view(np.uint8).data,
        {"ours": [], "plain": []},
    )

    def plain(folder):
        with (folder / "bytes").open("wb") as file:
            file.write(ring)
            file.flush()
            os.fsync(file.fileno())

    writers = {"ours": lambda folder: checkpoints.write(folder, 1, b"", b"", [ring]), "plain": plain}
    for _ in range(5):
        for name, write in writers.items():
            with tempfile.TemporaryDirectory(dir="runs") as folder:
                begun = time.perf_counter()
                write(Path(folder))
                times[name].append(time.perf_counter() - begun)
    return {"seconds": times, "ratio": median(times["ours"]) / median(times["plain"])}
