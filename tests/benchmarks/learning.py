"""Whether each recipe learns, with no overrides: `python -m tests.benchmarks.learning [GROUP ...]`.

The group `tracking_a_real_clip` needs a clip of a minute or more, whose path is in the variable CLIP.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from mpstrain.config.registry import ALGORITHMS, TASKS
from tests.benchmarks.stairs import share_climbed

OUTPUT = Path("runs/learning")
MPSTRAIN = (sys.executable, "-m", "mpstrain")
EPISODES = 50
# Seed 1 is the default, and was tuned on. The others here were not.
SEEDS = {
    "g1_walk_flat": (1, 43),
    "go1_walk_flat": (26, 27, 28),
    "go2_walk_flat": (1, 30, 31),
    "g1_motion_tracking": (22, 23, 24),
}


def train(task, algorithm, *settings, seed=1, name=None):
    """The seconds are those of the whole command, with its evaluation and export."""
    run = OUTPUT / f"{name or task.removeprefix('gym:')}-{algorithm}-{seed}"
    shutil.rmtree(run, ignore_errors=True)
    started = time.monotonic()
    words = f"--task={task}", f"--algo={algorithm}", f"algo.seed={seed}", f"training.log_dir={run}", *settings
    subprocess.check_call([*MPSTRAIN, "train", *words])
    return {"run": run.name, "seconds": round(time.monotonic() - started)}


def train_and_play(*words, **options):
    result = train(*words, **options)
    played = subprocess.check_output([*MPSTRAIN, "play", OUTPUT / result["run"], f"--episodes={EPISODES}", "--json"])
    return result | json.loads(played)


def steered(task):
    for seed in SEEDS[task]:
        result = train(task, TASKS[task].algorithm, seed=seed)
        trials = json.loads(subprocess.check_output([*MPSTRAIN, "sim2sim", OUTPUT / result["run"], "--json"]))
        share = sum(not trial["misses"] for trial in trials) / len(trials)
        yield result | {"trials": trials, "share_at_the_bar": share}, "share_at_the_bar", 1


def tracked(*settings, name=None):
    task = "g1_motion_tracking"
    for seed in SEEDS[task]:
        yield train_and_play(task, TASKS[task].algorithm, *settings, seed=seed, name=name), "task/clips_finished", 0.9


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
    yield from steered("g1_walk_flat")


def trotting():
    yield from steered("go1_walk_flat")


def trotting_go2():
    yield from steered("go2_walk_flat")


def stairs():
    result = train("go2_walk_flat", "fastsac", "env.terrain=stairs", seed=22, name="stairs")
    yield result | {"share_climbed": share_climbed(OUTPUT / result["run"])}, "share_climbed", 0.9


def tracking():
    yield from tracked()


def tracking_a_real_clip():
    if "CLIP" not in os.environ:
        print("tracking_a_real_clip is left out, because CLIP names no clip.", file=sys.stderr)
        return
    yield from tracked(f"env.motion_file={os.environ['CLIP']}", name="real_clip")


GROUPS = {
    group.__name__: group
    for group in (
        pendulum,
        inverted_pendulum,
        half_cheetah,
        walking,
        trotting,
        trotting_go2,
        stairs,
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
