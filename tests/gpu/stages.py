"""The stages, of which the most telling come first. Each starts its own daemons, and changes no setting of the card."""

import contextlib
import itertools
import json
import math
import tempfile
import time
from functools import partial

from mpstrain.config.registry import ALGORITHMS
from mpstrain.run import layout, scalars
from tests.gpu.stage import UNDER_MPS
from tests.programs import MPSTRAIN, is_clean, summary

_GOAL_S = 60
_KERNEL_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_VARIANTS = list(itertools.product(("cpu_pinned_double_buffer", "gpu_resident"), (True, False)))


def probe(stage):
    found = json.loads(stage.run(*UNDER_MPS, *MPSTRAIN, "probe", "--json") or "{}")
    replies = json.loads(stage.python("tests.gpu.replies") or "{}")
    doctor = json.loads(stage.run(*UNDER_MPS, *MPSTRAIN, "mps", "doctor", "--json", any_exit=True) or "{}")
    stage.measured = {"probe": found, "doctor": doctor, **replies}
    stage.checks |= {f"the doctor passes the {c['check']}": c["result"] == "passed" for c in doctor.get("checks", ())}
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
    stopped = stage.train("run", "pendulum", "sac", settings, stop_when=lambda: layout.checkpoints(run))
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
    """The default run, as a newcomer starts it."""
    seconds = _train_the_default_from_cold(stage, {"walk": stage.folder / "walk"})
    stage.expect_learning(f"it is trained and exported within {_GOAL_S} s of a cold start", seconds <= _GOAL_S)


def g1_pack(stage):
    seeds = ["101", "102"] if stage.quick else ["101", "102", "103", "104"]
    runs = {f"seed-{seed}": stage.folder / f"walk/seed-{seed}" for seed in seeds}
    _train_the_default_from_cold(stage, runs, f"--sweep=seed={','.join(seeds)}")


def _train_the_default_from_cold(stage, runs, *flags):
    """Trains with empty kernel caches, judges each run by the bar, and returns the seconds of the whole command."""
    settings = {"training.cuda_process_sharing": "mps", "training.log_dir": stage.folder / "walk"}
    settings |= {"algo.max_iterations": 5, "training.no_play": True} if stage.quick else {}
    # On a simulated GPU, Warp's kernels would take minutes.
    caches = [*_KERNEL_CACHES, *([] if stage.quick else ["WARP_CACHE_PATH"])]
    with tempfile.TemporaryDirectory() as empty:
        words, started = ("train", "--task=g1_walk_flat", *flags, *stage.keys(settings)), time.monotonic()
        done = stage.run(*UNDER_MPS, *MPSTRAIN, *words, env={name: f"{empty}/{name}" for name in caches})
        stage.measured["seconds_from_cold"] = round(time.monotonic() - started, 1)
    stage.checks["the command completes"] = done is not None
    for name, run in runs.items():
        if (run / layout.SUMMARY).exists():
            _judge(stage, name, run)
    return math.inf if done is None else stage.measured["seconds_from_cold"]


def _judge(stage, name, run):
    found = summary(run)
    returns = [point["episode/return"] for point in scalars.read_points(run).values() if "episode/return" in point]
    stage.measured[name] = {"summary": found, "returns": returns}
    if found["status"] != "completed":
        return
    stage.checks[f"{name} has its replay intact"] = is_clean(run)
    stage.checks[f"{name} was compiled and used CUDA graphs throughout"] = _fast_paths(found) == {True}
    brief = ["--command=1,0,0", "--seconds=0.5"] if stage.quick else []
    trials = json.loads(stage.run(*MPSTRAIN, "sim2sim", run, "--json", *brief) or "[]")
    misses = sorted({figure for trial in trials for figure in trial["misses"]})
    stage.measured[name] |= {"trials": trials, "misses": misses}
    stage.checks[f"{name} was exported and tried in sim2sim"] = bool(trials)
    stage.expect_learning(f"{name} meets the bar", bool(trials) and not misses)


def sharing(work, target, stage, flags=()):
    output, judged = stage.folder / "sharing.json", target and not stage.quick
    options = ["--repeats=1", "--iterations=3", "--last=1"] if stage.quick else []
    options += [f"--threshold={target}"] if judged else []
    done = stage.run(*MPSTRAIN, "bench", "sharing", work, f"--output={output}", *flags, *options, *stage.keys())
    stage.checks[f"MPS gains {target}%" if judged else "both arms ran"] = done is not None
    with contextlib.suppress(FileNotFoundError):
        stage.measured = json.loads(output.read_text())


def members(stage):
    """Four members are to have twice one run's rate. It comes last, when the kernels are compiled."""
    if stage.quick:
        sharing("--task=pendulum", None, stage, ["--members=2", "--seconds=0.5"])
    else:
        flags = ["--members=1,2,4", "--repeats=1", "--iterations=100", "--seconds=10"]
        sharing("--task=g1_walk_flat", 100, stage, flags)


def _score(found):
    return (found["evaluation"] or {}).get("mean_return", -1e9)


def _fast_paths(found):
    """Whether each part was compiled, and whether it was graphed, as a set."""
    execution = found["runtime_manifest"]["execution"]
    return {part[how] for part in (execution, *execution["collector"].values()) for how in ("compiled", "cuda_graph")}


STAGES = {
    "probe": probe,
    "g1-learns": g1_learns,
    "g1-pack": g1_pack,
    **{algorithm: partial(pendulum, algorithm) for algorithm in ALGORITHMS},
    "resume": resume,
    "replay": replay,
    "sharing": partial(sharing, "--task=pendulum", None),
    "g1-tracking": partial(sharing, "--workload=tracking", 10),
    "g1-walk": partial(sharing, "--workload=walking", 20),
    "members": members,
}
