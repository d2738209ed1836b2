"""Whether each recipe learns, with no overrides: `python -m tests.benchmarks.learning [GROUP ...]`.

A run that outlasts its time is stopped by SIGTERM, and judged by its checkpoint.
"""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

from mpstrain.contract.config.registry import ALGORITHMS
from mpstrain.env import Context
from mpstrain.results.evaluate import evaluate
from mpstrain.tasks.loader import build_environment
from tests import holosoma

OUTPUT = Path("runs/learning")
MPSTRAIN = (sys.executable, "-m", "mpstrain")
EPISODES = 50


def train_and_play(task, algorithm, *settings, seed=1, minutes=15):
    run = OUTPUT / f"{task.removeprefix('gym:')}-{algorithm}-{seed}"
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


def zero_action(task, options):
    context = Context(num_envs=EPISODES, seed=0, device=torch.device("cpu"), simulator="mujoco")
    environment = build_environment(task, options, context)
    still = torch.zeros(EPISODES, environment.spec.action_dim)
    return evaluate(environment, lambda _: still, torch.ones(EPISODES, dtype=torch.bool), EPISODES)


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
    untrained = {"zero_action": zero_action("g1_walk_flat", {}).model_dump()}
    yield train_and_play("g1_walk_flat", "fastsac", minutes=30) | untrained, "mean_length", 200


def walking_with_the_others():
    for algorithm in ("sac", "flashsac", "warpsac"):
        yield train_and_play("g1_walk_flat", algorithm, minutes=15), "mean_length", 200


def tracking():
    clip = holosoma.clip()
    still = zero_action("g1_motion_tracking", {"env.motion_file": str(clip)})
    result = train_and_play("g1_motion_tracking", "fastsac", f"env.motion_file={clip}", minutes=30)
    yield result | {"zero_action": still.model_dump()}, "mean_return", still.mean_return


GROUPS = {
    group.__name__: group
    for group in (pendulum, inverted_pendulum, half_cheetah, walking, walking_with_the_others, tracking)
}


def main(names):
    if unknown := set(names) - set(GROUPS):
        sys.exit(f"unknown group {unknown.pop()}. Choose among {', '.join(GROUPS)}.")
    missed = 0
    for name in names or GROUPS:
        for result, figure, target in GROUPS[name]():
            result |= {"figure": figure, "target": target, "met": result[figure] > target}
            (OUTPUT / f"{result['run']}.json").write_text(json.dumps(result, indent=1))
            print(json.dumps(result), flush=True)
            missed += not result["met"]
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
