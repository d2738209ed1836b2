"""Against Stable-Baselines3, at whichever thread count suits it best."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from mpstrain.config import recipes
from mpstrain.host.resources import cpu_count
from mpstrain.results.evaluate import LoadedPolicy
from mpstrain.run import layout, scalars, snapshot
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
    "algo.algo_params.precision": "float32",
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


def our_rate(threads, seed):
    # The learner gets half of `training.threads`. One world's collector is idle most of the time.
    keys = {"algo.seed": seed, "training.threads": 2 * threads}
    with tempfile.TemporaryDirectory() as run:
        ours(run, LIKE_THE_PEER | keys)
        return scalars.mean_timings(scalars.read_points(Path(run)), 600)["steps_per_s"]


def sac_updates():
    """Each side at each number of threads for its updates, in turns."""
    rates, theirs = ({threads: [] for threads in thread_counts()} for _ in range(2))
    for seed in range(1, 6):
        for threads in thread_counts():
            rates[threads].append(our_rate(threads, seed))
            theirs[threads].append(peer("rate", threads, seed))
    best = max(map(median, theirs.values()))
    return {"ours_per_s": rates, "peer_per_s": theirs, "ratio": {n: median(r) / best for n, r in rates.items()}}


def our_seconds(seed):
    """From the start of the process to the first checkpoint that passes."""
    checkpoints = {"algo.seed": seed, "algo.save_interval": 50, "training.keep_checkpoints": 1000}
    with tempfile.TemporaryDirectory() as run:
        started = time.time()
        ours(run, recipes.PENDULUM.keys("sac") | checkpoints)
        for path in reversed(layout.checkpoints(Path(run))):
            stored = snapshot.find(path)
            act = LoadedPolicy(stored.policy(), stored.header.spec)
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
