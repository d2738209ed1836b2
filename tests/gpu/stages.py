"""The stages, in their order. Each starts daemons of its own, and changes none of the card's settings."""

import contextlib
import itertools
import json
import statistics
from functools import partial
from importlib.util import find_spec

from mpstrain.contract.config.registry import ALGORITHMS
from mpstrain.results import run_files, scalars
from tests.gpu.stage import UNDER_MPS
from tests.programs import MPSTRAIN

_VARIANTS = list(itertools.product(("cpu_pinned_double_buffer", "gpu_resident"), (True, False)))


def probe(stage):
    found = json.loads(stage.run(*UNDER_MPS, *MPSTRAIN, "probe", "--json") or "{}")
    replies = json.loads(stage.python("tests.gpu.replies") or "{}")
    stage.measured = {"probe": found, **replies}
    stage.checks["the probe passes under a daemon"] = found.get("validated", False)
    stage.checks["both client PIDs are in the daemon's list"] = found.get("checks", {}).get("clients") == "passed"
    stage.checks["the daemon's replies were recorded"] = bool(replies)


def pendulum(algorithm, stage):
    # A quick check gives each algorithm another of the variants.
    for pipeline, fast in [_VARIANTS[list(ALGORITHMS).index(algorithm) % len(_VARIANTS)]] if stage.quick else _VARIANTS:
        name = f"{pipeline}-{'compiled' if fast else 'eager'}"
        settings = {
            "training.replay_pipeline": pipeline,
            "algo.algo_params.use_compile": fast,
            # In bfloat16, as the G1's recipes are.
            "algo.algo_params.precision": "auto",
            "algo.max_iterations": 5 if stage.quick else 1000,
        }
        if found := stage.train(name, "pendulum", algorithm, settings):
            stage.expect_learning(f"{name} scores above -200", _score(found) > -200)
            stage.checks[f"{name} used CUDA graphs as asked"] = _fast_paths(found) == {fast}


def resume(stage):
    run, iterations = stage.folder / "run", 100 if stage.quick else 3000
    settings = {"algo.max_iterations": iterations, "algo.save_interval": iterations // 20}
    stopped = stage.train("run", "pendulum", "sac", settings, stop_when=lambda: run_files.checkpoints(run))
    if stopped and (found := stage.train("run", "pendulum", "sac", settings)):
        stage.checks["it goes on from where it stopped, with its replay"] = (
            0 < stopped["completed_iterations"] == found["resumed_from_iteration"] < iterations
            and not found["replay_refilled"]
        )
        stage.expect_learning("it scores above -200", _score(found) > -200)


def replay(stage):
    sizes = ["--rows=64", "--sampled=8", "--new=4", "--ticks=1"] if stage.quick else []
    stage.measured = json.loads(stage.run(*MPSTRAIN, "bench", "replay", "--device=cuda", "--json", *sizes) or "{}")
    stage.checks["both pipelines were timed"] = bool(stage.measured)


def g1_learns(stage):
    if _skips_without_warp(stage):
        return
    settings = {"algo.max_iterations": 5} if stage.quick else {}
    if found := stage.train("walk", "g1_walk_flat", "fastsac", settings):
        points = scalars.read_points(stage.folder / "walk").values()
        returns = stage.measured["returns"] = [point["episode/return"] for point in points if "episode/return" in point]
        early, late = (statistics.mean(part or [0]) for part in (returns[:10], returns[-10:]))
        stage.expect_learning("its return at least doubles", late > 2 * abs(early))
        stage.checks["the updates and the whole step were compiled, and used CUDA graphs"] = _fast_paths(found) == {
            True
        }


def sharing(task, target, stage, flags=()):
    if task != "pendulum" and _skips_without_warp(stage):
        return
    output, judged = stage.folder / "sharing.json", target and not stage.quick
    options = ["--repeats=1", "--iterations=3", "--last=1"] if stage.quick else []
    options += [f"--threshold={target}"] if judged else []
    done = stage.run(
        *MPSTRAIN, "bench", "sharing", f"--task={task}", f"--output={output}", *flags, *options, *stage.keys()
    )
    stage.checks[f"MPS gains {target}%" if judged else "both arms ran"] = done is not None
    with contextlib.suppress(FileNotFoundError):
        stage.measured = json.loads(output.read_text())


def members(stage):
    """Four members are to have twice one run's rate. It comes last, when the kernels are compiled."""
    if stage.quick:
        sharing("pendulum", None, stage, ["--members=2", "--seconds=0.5"])
    else:
        sharing("g1_walk_flat", 100, stage, ["--members=1,2,4", "--repeats=1", "--iterations=100", "--seconds=10"])


def _skips_without_warp(stage):
    stage.skipped = None if find_spec("mujoco_warp") else "(mujoco-warp is not installed)"
    return stage.skipped


def _score(summary):
    return (summary["evaluation"] or {}).get("mean_return", -1e9)


def _fast_paths(summary):
    """Whether each part was compiled, and whether it was graphed, as a set."""
    execution = summary["runtime_manifest"]["execution"]
    return {part[how] for part in (execution, *execution["collector"].values()) for how in ("compiled", "cuda_graph")}


STAGES = {
    "probe": probe,
    **{algorithm: partial(pendulum, algorithm) for algorithm in ALGORITHMS},
    "resume": resume,
    "replay": replay,
    "sharing": partial(sharing, "pendulum", None),
    "g1-learns": g1_learns,
    "g1-tracking": partial(sharing, "g1_motion_tracking", 10),
    "g1-walk": partial(sharing, "g1_walk_flat", 20),
    "members": members,
}
