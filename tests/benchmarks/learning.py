"""Whether each recipe learns, with no overrides: `python -m tests.benchmarks.learning [GROUP ...]`.

A run that outlasts its time is stopped by SIGTERM, and judged by its checkpoint.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean

import torch

from mpstrain.contract.config.registry import ALGORITHMS
from mpstrain.env import Context
from mpstrain.results import scalars
from mpstrain.results.evaluate import evaluate
from mpstrain.tasks.loader import build_environment
from tests import holosoma

OUTPUT = Path("runs/learning")
MPSTRAIN = (sys.executable, "-m", "mpstrain")
EPISODES = 50
# This is in m/s and in rad/s.
MAX_ERROR = 0.15
_LAST_POINTS = 10


def train_and_play(task, algorithm, *settings, seed=1, minutes=15, name=None):
    run = OUTPUT / f"{name or task.removeprefix('gym:')}-{algorithm}-{seed}"
    shutil.rmtree(run, ignore_errors=True)
    quiet = ("training.no_play=true", "training.export_onnx=false", f"training.log_dir={run}")
    started = time.monotonic()
    trainer = subprocess.Popen(
        [*MPSTRAIN, "train", f"--task={task}", f"--algo={algorithm}", f"algo.seed={seed}", *settings, *quiet]
    )
    try:
        trainer.wait(minutes * 60 - 10)
    except subprocess.TimeoutExpired:
        trainer.terminate()
        trainer.wait()
    seconds = round(time.monotonic() - started)
    played = subprocess.check_output([*MPSTRAIN, "play", run, f"--episodes={EPISODES}", "--json"])
    return {"run": run.name, "seconds": seconds, **json.loads(played)}


def steered(task, seed):
    """Trains, and then tries standing, each limit of the commands and each corner of them under `sim2sim`."""
    result = train_and_play(task, "fastsac", seed=seed, minutes=30)
    run = OUTPUT / result["run"]
    subprocess.check_call([*MPSTRAIN, "export", run])
    trials = json.loads(subprocess.check_output([*MPSTRAIN, "sim2sim", run, "--json"]))
    return result | {"trials": trials, "share_followed": sum(map(is_followed, trials)) / len(trials)}


def is_followed(trial):
    if trial["fell_at_s"] is not None:
        return False
    is_close = max(trial["velocity_error"], trial["yaw_rate_error"]) <= MAX_ERROR
    return is_close and (any(trial["command"]) or trial["stepping"] == 0)


def zero_action(task, options):
    context = Context(num_envs=EPISODES, seed=0, device=torch.device("cpu"), simulator="mujoco")
    environment = build_environment(task, options, context)
    still = torch.zeros(EPISODES, environment.spec.action_dim)
    return evaluate(environment, lambda _: still, torch.ones(EPISODES, dtype=torch.bool), EPISODES).evaluation


def pendulum():
    for algorithm in ALGORITHMS:
        for seed in (1, 2, 3):
            yield train_and_play("pendulum", algorithm, seed=seed), "mean_return", -200


def inverted_pendulum():
    for algorithm in ALGORITHMS:
        yield train_and_play("gym:InvertedPendulum-v5", algorithm), "mean_return", 950


def half_cheetah():
    yield train_and_play("gym:HalfCheetah-v5", "fastsac"), "mean_return", 2000


def walking():
    for seed in (1, 2):
        yield steered("g1_walk_flat", seed), "share_followed", 1


def trotting():
    for seed in (1, 2):
        yield steered("go1_walk_flat", seed), "share_followed", 1


def walking_with_the_others():
    for algorithm in ("sac", "flashsac", "warpsac"):
        yield train_and_play("g1_walk_flat", algorithm, minutes=15), "mean_length", 200


def tracking():
    """Judges the last episodes of training too, which start anywhere in the clip. Those of `play` are all alike."""
    result, share = train_and_play("g1_motion_tracking", "fastsac", minutes=30), "task/clips_finished"
    logged = [point[share] for point in scalars.read_points(OUTPUT / result["run"]).values() if share in point]
    in_training = mean(logged[-_LAST_POINTS:])
    yield (
        result | {"in_training": in_training, "share_finished": min(in_training, result[share])},
        "share_finished",
        0.9,
    )


def tracking_a_real_clip():
    clip = holosoma.clip()
    still = zero_action("g1_motion_tracking", {"env.motion_file": str(clip)})
    result = train_and_play("g1_motion_tracking", "fastsac", f"env.motion_file={clip}", minutes=30, name="real_clip")
    yield result | {"zero_action": still.model_dump()}, "mean_return", still.mean_return


GROUPS = {
    group.__name__: group
    for group in (
        pendulum,
        inverted_pendulum,
        half_cheetah,
        walking,
        trotting,
        walking_with_the_others,
        tracking,
        tracking_a_real_clip,
    )
}


def main(names):
    if unknown := set(names) - set(GROUPS):
        sys.exit(f"unknown group {unknown.pop()}. Choose among {', '.join(GROUPS)}.")
    missed = 0
    for name in names or GROUPS:
        for result, figure, target in GROUPS[name]():
            result |= {"figure": figure, "target": target, "met": result[figure] >= target}
            (OUTPUT / f"{result['run']}.json").write_text(json.dumps(result, indent=1))
            print(json.dumps(result), flush=True)
            missed += not result["met"]
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
