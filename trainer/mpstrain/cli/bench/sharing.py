"""Compares training speed with MPS and without, from whole runs of the trainer that each bring their evidence.

The two workloads have the sizes of the runs behind UniLab's published figures. They are for timing only: we have not
seen them learn.
"""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.api.report import Outcome, Summary
from mpstrain.config.keys import flatten, invalid, known_keys
from mpstrain.config.registry import find_algorithm
from mpstrain.config.request import Request
from mpstrain.cuda import nvml, visibility
from mpstrain.cuda.nvml import display_uuid
from mpstrain.mps.supervisor import choose_gpu
from mpstrain.run import records, scalars

log = logging.getLogger(__name__)

Run = dict[str, Any]

ARMS = ("default", "mps")
_MPSTRAIN = (sys.executable, "-m", "mpstrain")
_TIMINGS = ("steps_per_s", "iteration_ms", "learner_train_ms", "learner_wait_ms")
# The driver may list a process for a moment after it has ended.
_LEAVE_S = 5.0


class Workload(NamedTuple):
    task: str
    algorithm: str
    keys: Mapping[str, object]

    def request(self, algorithm: str | None, simulator: str | None, given: Mapping[str, object]) -> Request:
        """The benchmark sets the iterations. Another algorithm gets those of the workload's keys that it has."""
        algorithm = find_algorithm(algorithm or self.algorithm).name
        known = known_keys(find_algorithm(algorithm).groups).keys() - {"algo.max_iterations"}
        kept = {key: value for key, value in self.keys.items() if key in known or key.startswith("env.")}
        return Request(self.task, algorithm, simulator, kept | dict(given))


_ALGO = {"num_envs": 2048, "replay_buffer_n": 512, "learning_starts": 10, "use_symmetry": False}
_PARAMS = {"learning_rate": 3e-4, "n_step": 1, "num_atoms": 101}
_ENV = {"history": 1, "held_joints": None, "stiff_joints": None, "randomize.enabled": False}

_WALKING = {
    "algo": _ALGO | {"batch_size": 8192, "updates_per_step": 8, "max_iterations": 5000, "gamma": 0.97, "tau": 0.125},
    "algo.algo_params": _PARAMS
    | {
        "actor_every": 4,
        "actor_layers": [512, 256, 128],
        "critic_layers": [768, 384, 192],
        "value_range": 20,
        "initial_alpha": 0.001,
        "entropy_ratio": 0,
        "final_rate_share": 1,
        "smoothness": 0,
    },
    "env": _ENV,
    # This leaves 98 observations for the actor, and 104 for the critics.
    "env.observations": dict.fromkeys(
        ("foot_lifts", "feet_ahead", "feet_apart", "feet_down", "action_delay", "grip_and_strength"), 0
    ),
}
_TRACKING = {
    "algo": _ALGO | {"batch_size": 2048, "updates_per_step": 4, "max_iterations": 20000, "gamma": 0.99, "tau": 0.05},
    "algo.algo_params": _PARAMS
    | {"actor_every": 2, "actor_width": 128, "critic_width": 256, "blocks": 2, "initial_alpha": 0.01},
    "env": _ENV | {"actions_from_clip": False, "action_scale": 2, "action_limit": 1},
    # This leaves 160 observations for the actor, and 289 for the critics.
    "env.observations": {
        "reference_anchor_position_in_anchor_frame": 1,
        "base_linear_velocity": 1,
        "critic_anchor_position": 0,
        "action_delay": 0,
    },
}

WORKLOADS = {
    "walking": Workload("g1_walk_flat", "fastsac", flatten(_WALKING)),
    "tracking": Workload("g1_motion_tracking", "flashsac", flatten(_TRACKING)),
}


def measure(request: Request, gpu_name: str | None, repeats: int, iterations: int, last: int) -> list[Run]:
    request, gpu, runs = prepared(request, iterations), choose_gpu(gpu_name), list[Run]()
    for arm in arms_in_turn(repeats):
        log.info("run %d of %d on %s: %s", len(runs) + 1, 2 * repeats, gpu, arm)
        with tempfile.TemporaryDirectory(prefix="mpstrain-bench-") as folder:
            can_list_processes = nvml.processes_on(gpu) is not None
            with training(request, arm, gpu, Path(folder)) as trainer:
                if code := trainer.wait():
                    raise MpstrainError(Reason.BENCHMARK_INVALID, f"the {arm} run exited {code}. Its error is above.")
            left = 0 if can_list_processes else "unavailable"
            runs.append(read_run(Path(folder), arm, last) | {"gpu": gpu.name, "processes_left": left})
    return runs


def prepared(request: Request, iterations: int) -> Request:
    """Returns the request with the keys that every benchmark run has. Raises InputError if the user set one."""
    fixed = {
        "training.device": "cuda",
        "training.no_play": True,
        "training.export_onnx": False,
        "algo.max_iterations": iterations,
        "algo.save_interval": 0,
    }
    if taken := request.overrides.keys() & {*fixed, "training.log_dir", "training.cuda_process_sharing"}:
        raise invalid(f"the benchmark sets {taken.pop()} itself. Remove it.")
    request.check()
    return replace(request, overrides={**request.overrides, **fixed})


def arms_in_turn(repeats: int) -> list[str]:
    """Each repeat turns the order round, so that a GPU that warms up favours neither arm."""
    return [arm for repeat in range(repeats) for arm in (ARMS[::-1] if repeat % 2 else ARMS)]


@contextmanager
def training(request: Request, arm: str, gpu: nvml.Gpu, folder: Path, *flags: str) -> Iterator[subprocess.Popen[bytes]]:
    """Runs the trainer during the block, stops it afterwards, and checks that it has left the GPU."""
    own = {"training.log_dir": str(folder), "training.cuda_process_sharing": "mps" if arm == "mps" else None}
    command = [*_MPSTRAIN, "train", *flags, *replace(request, overrides={**request.overrides, **own}).argv()]
    # An MPS run gets a daemon of its own, which is gone again when the baseline runs.
    wrapper = [*_MPSTRAIN, "mps", "run", "--"] if arm == "mps" else []
    before = nvml.processes_on(gpu)
    with subprocess.Popen(
        [*wrapper, *command], env=os.environ | {visibility.VISIBLE: display_uuid(gpu.uuid)}
    ) as trainer:
        try:
            yield trainer
        finally:
            trainer.terminate()
    _refuse_leftovers(gpu, before, arm)


def _refuse_leftovers(gpu: nvml.Gpu, before: set[int] | None, arm: str) -> None:
    """Raises MpstrainError if the run left a process on the GPU, since that would slow the next run down."""
    deadline = time.monotonic() + _LEAVE_S
    while before is not None and (left := (nvml.processes_on(gpu) or set()) - before):
        if time.monotonic() > deadline:
            raise MpstrainError(
                Reason.BENCHMARK_INVALID,
                f"after the {arm} run, the processes {sorted(left)} are on {gpu}, and were not before. "
                "End them, and keep other work off the GPU during the benchmark.",
            )
        time.sleep(0.1)


def read_run(path: Path, arm: str, last: int) -> Run:
    manifest = checked_manifest(path, arm)
    return {"arm": arm, **scalars.mean_timings(scalars.read_points(path), last), "runtime_manifest": manifest}


def checked_manifest(path: Path, arm: str, status: Outcome = "completed") -> dict[str, Any]:
    """Returns a run's evidence. Raises MpstrainError unless that shows a sound run which belongs to that arm."""
    summary = records.read_summary(path)
    sharing = summary.runtime_manifest.cuda_process_sharing
    if arm == "default" and sharing.effective:
        problem = f"ran under the MPS daemon at {sharing.control_pipe}. Stop it, and unset CUDA_MPS_PIPE_DIRECTORY"
    elif arm == "mps" and not sharing.validated:
        problem = "has no proof of MPS"
    elif faults := integrity_faults(summary, status):
        problem = f"is not sound: {'; '.join(faults)}"
    else:
        return summary.runtime_manifest.model_dump(mode="json")
    raise MpstrainError(Reason.BENCHMARK_INVALID, f"the {arm} run {problem}.")


def integrity_faults(summary: Summary, status: Outcome = "completed") -> list[str]:
    ingress, shutdown = summary.runtime_manifest.replay_ingress, summary.runtime_manifest.shutdown
    if summary.status != status or not ingress or not shutdown:
        return [f"it did not complete (its status is {summary.status})"]
    published, released, done = ingress.published_sequence, ingress.release_sequence, summary.completed_iterations
    faults = (
        (not published == released == done, f"{published} chunks were published and {released} used, of {done}"),
        (ingress.occupancy, f"{ingress.occupancy} chunks were left waiting"),
        (ingress.dropped_batches, f"{ingress.dropped_batches} batches were dropped"),
        (ingress.early_returns, f"{ingress.early_returns} writes were abandoned"),
        (shutdown.cleanup_errors, f"its clean-up failed with {', '.join(shutdown.cleanup_errors)}"),
    )
    return [description for found, description in faults if found]


def compare(runs: Sequence[Run], threshold: float | None) -> dict[str, Any]:
    means = {
        arm: {name: statistics.mean(run[name] for run in runs if run["arm"] == arm) for name in _TIMINGS}
        for arm in ARMS
    }
    gain = 100 * (means["mps"]["steps_per_s"] / means["default"]["steps_per_s"] - 1)
    passed = threshold is None or gain >= threshold
    return {
        "gain_percent": gain,
        "threshold_percent": threshold,
        "passed": passed,
        "means": means,
        "runs": runs,
    }


def table(result: dict[str, Any]) -> str:
    def row(label: str, metrics: dict[str, float], evidence: str = "") -> str:
        return f"{label:14}" + "".join(f"{metrics[name]:18,.1f}" for name in _TIMINGS) + f"  {evidence}".rstrip()

    lines = [" " * 14 + "".join(f"{name:>18}" for name in _TIMINGS) + "  evidence"]
    for run in result["runs"]:
        sharing, ingress = (run["runtime_manifest"][block] for block in ("cuda_process_sharing", "replay_ingress"))
        chunks = f"{ingress['release_sequence']} of {ingress['published_sequence']} chunks"
        lines.append(row(run["arm"], run, f"{'MPS validated' if sharing['validated'] else 'no MPS'}, {chunks}"))
    lines += [row(f"mean {arm}", metrics) for arm, metrics in result["means"].items()]
    target = result["threshold_percent"]
    verdict = "" if target is None else f", which {'meets' if result['passed'] else 'misses'} {target:+g}%"
    return "\n".join([*lines, f"MPS changes steps/s by {result['gain_percent']:+.1f}%{verdict}."])
