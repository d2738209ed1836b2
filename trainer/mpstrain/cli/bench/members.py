"""Measures the total speed of several members on one GPU, with MPS and without.

Members start and end at different moments, and one that has the GPU to itself is faster. So the members get more
iterations than they can finish, and only a stretch in which all of them train is timed.
"""

import logging
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.api.packs import unfold
from mpstrain.api.report import MAX_MEMBERS, Progress, Report
from mpstrain.cli.bench import sharing
from mpstrain.config.keys import invalid
from mpstrain.config.request import Request
from mpstrain.mps.supervisor import choose_gpu
from mpstrain.run import records

log = logging.getLogger(__name__)

_ENDLESS = 10**7
_POLL_S = 0.01


class Sighting(NamedTuple):
    time: float
    # This has an entry for each member.
    progress: list[Progress]


def parse_counts(text: str) -> list[int]:
    """Returns the pack sizes, with 1 among them, since the others are compared with it."""
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and 1 <= int(word) <= MAX_MEMBERS for word in words):
        raise invalid(f"--members cannot be {text!r:.80}. Give numbers from 1 to {MAX_MEMBERS}, as in 1,2,4.")
    return sorted({1, *map(int, words)})


def measure(
    request: Request, gpu_name: str | None, counts: list[int], repeats: int, warm_up: int, seconds: float
) -> list[sharing.Run]:
    if "algo.seed" in request.overrides:
        raise invalid("the benchmark sets algo.seed itself. Remove it.")
    request, gpu, runs = sharing.prepared(request, _ENDLESS), choose_gpu(gpu_name), list[sharing.Run]()
    for count in counts:
        for arm in sharing.arms_in_turn(repeats):
            log.info("pack %d of %d on %s: %d, %s", len(runs) + 1, 2 * repeats * len(counts), gpu, count, arm)
            with tempfile.TemporaryDirectory(prefix="mpstrain-bench-") as scratch:
                folder, report, seeds = Path(scratch, "pack"), Path(scratch, "report"), range(1, count + 1)
                flags = f"--sweep=seed={','.join(map(str, seeds))}", f"--report-file={report}"
                with sharing.training(request, arm, gpu, folder, *flags) as trainer:
                    rates = steady_rates(_sightings(trainer, report), warm_up, seconds)
                manifests = [sharing.checked_manifest(folder / f"seed-{seed}", arm, "interrupted") for seed in seeds]
            figures = {"steps_per_s": sum(rates), "each": rates, "runtime_manifests": manifests}
            runs.append({"members": count, "arm": arm, "gpu": gpu.name} | figures)
    return runs


def steady_rates(sightings: Iterator[Sighting], warm_up: int, seconds: float) -> list[float]:
    """Returns each member's steps a second, between moments at which its progress was seen to change."""
    previous = next(seen for seen in sightings if all(progress.iteration >= warm_up for progress in seen.progress))
    changes: list[list[tuple[float, int]]] = [[] for _ in previous.progress]
    while not all(marks and marks[-1][0] - marks[0][0] >= seconds for marks in changes):
        seen = next(sightings)
        for marks, before, now in zip(changes, previous.progress, seen.progress, strict=True):
            if now.env_steps != before.env_steps:
                marks.append((seen.time, now.env_steps))
        previous = seen
    return [(marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0]) for marks in changes]


def _sightings(trainer: subprocess.Popen[bytes], file: Path) -> Iterator[Sighting]:
    while trainer.poll() is None:
        time.sleep(_POLL_S)
        pack = records.read_if_sound(Report, file)
        reports = [member.report for member in unfold(pack)] if pack else []
        if any(report.state not in ("starting", "running") for report in reports):
            break
        if reports and all(report.progress for report in reports):
            yield Sighting(time.monotonic(), [report.progress for report in reports if report.progress])
    raise MpstrainError(Reason.BENCHMARK_INVALID, "a member ended before it was timed. Its error is above.")


def compare(runs: Sequence[sharing.Run], threshold: float | None) -> dict[str, Any]:
    """The gain is that of the largest pack under MPS, over one run in whichever arm is faster."""
    counts = sorted({run["members"] for run in runs})
    means = {
        count: {
            arm: statistics.mean(run["steps_per_s"] for run in runs if (run["members"], run["arm"]) == (count, arm))
            for arm in sharing.ARMS
        }
        for count in counts
    }
    gain = 100 * (means[counts[-1]]["mps"] / max(means[1].values()) - 1)
    passed = threshold is None or gain >= threshold
    return {"gain_percent": gain, "threshold_percent": threshold, "passed": passed, "means": means, "runs": runs}


def table(result: dict[str, Any]) -> str:
    means, target = result["means"], result["threshold_percent"]
    lines = [f"{'members':>8}{'steps/s, no MPS':>20}{'steps/s, MPS':>20}"]
    lines += [f"{count:8}{rates['default']:20,.1f}{rates['mps']:20,.1f}" for count, rates in means.items()]
    verdict = "" if target is None else f", which {'meets' if result['passed'] else 'misses'} {target:+g}%"
    return "\n".join(
        [*lines, f"{max(means)} under MPS change one run's rate by {result['gain_percent']:+.1f}%{verdict}."]
    )
