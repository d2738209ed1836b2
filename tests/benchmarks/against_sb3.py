"""Against Stable-Baselines3, at whichever thread count suits it best."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from mpstrain.host.limits import cpu_count
from mpstrain.results import run_files, scalars, snapshot
from mpstrain.results.evaluate import controller
from mpstrain.tasks.recipes import recipe
from tests.benchmarks.pendulum_score import TARGET, score
from tests.programs import mpstrain

SEEDS = (1, 2, 3)
# Stable-Baselines3's defaults.
LIKE_THE_PEER = {
    "algo.num_envs": 1,
    "algo.batch_size": 256,
    "algo.updates_per_step": 1,
    "algo.learning_starts": 100,
    "algo.max_iterations": 800,
    "algo.tau": 0.005,
    "algo.algo_params.actor_every": 1,
}


def ours(run, keys):
    keys = keys | {
        "training.log_dir": run,
        "training.device": "cpu",
        "training.no_play": True,
        "training.export_onnx": False,
    }
    mpstrain("train", "--task=gym:Pendulum-v1", *(f"{key}={value}" for key, value in keys.items()))


def peer(mode, threads, seed):
    return float(
        subprocess.check_output([sys.executable, "-m", "tests.benchmarks.sb3_peer", mode, str(threads), str(seed)])
    )


def thread_counts():
    return sorted({1, min(2, cpu_count()), min(4, cpu_count())})


def sac_updates():
    """In float32 as the peer is, and in the precision that we would choose on this machine."""
    rates, theirs = {"float32": [], "auto": []}, {threads: [] for threads in thread_counts()}
    for seed in SEEDS:
        for precision, found in rates.items():
            with tempfile.TemporaryDirectory() as run:
                ours(run, LIKE_THE_PEER | {"algo.seed": seed, "algo.algo_params.precision": precision})
                found.append(scalars.mean_timings(scalars.read_points(Path(run)), 600)["steps_per_s"])
        for threads, found in theirs.items():
            found.append(peer("rate", threads, seed))
    best = max(map(median, theirs.values()))
    return {"ours_per_s": rates, "peer_per_s": theirs, "ratio": {name: median(r) / best for name, r in rates.items()}}


def our_seconds(seed):
    """From the start of the process to the first checkpoint that passes."""
    checkpoints = {"algo.seed": seed, "algo.save_interval": 50, "training.keep_checkpoints": 1000}
    with tempfile.TemporaryDirectory() as run:
        started = time.time()
        ours(run, recipe("pendulum", "sac", "torch", gpu=False) | checkpoints)
        for path in reversed(run_files.checkpoints(Path(run))):
            stored = snapshot.find(path)
            act = controller(stored.policy(), stored.header.spec)
            if score(lambda obs, act=act: act(torch.from_numpy(obs)).numpy()) > TARGET:
                return path.stat().st_ctime - started
    return float("inf")


def peer_seconds(threads, seed):
    started = time.time()
    return peer("learn", threads, seed) - started


def time_to_learn():
    seconds = [our_seconds(seed) for seed in SEEDS]
    theirs = {threads: [peer_seconds(threads, seed) for seed in SEEDS] for threads in thread_counts()}
    return {"ours_s": seconds, "peer_s": theirs, "ratio": min(map(median, theirs.values())) / median(seconds)}
