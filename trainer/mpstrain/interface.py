"""Trains, probes and loads policies from Python.

`train` and `probe` run the command in a process of its own. The caller's process may have started CUDA outside MPS, and
must keep its own signal handlers, threads and working directory.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.api.report import Report
from mpstrain.config import keys
from mpstrain.config.registry import find_task
from mpstrain.config.request import Request
from mpstrain.config.resolve import check_here
from mpstrain.run import records
from mpstrain.run.directory import directory_for

if TYPE_CHECKING:
    from mpstrain.results.evaluate import LoadedPolicy

# It has a `reason`, which the troubleshooting page lists, and a `message`.
Error = MpstrainError


def train(
    task: str, algorithm: str | None = None, simulator: str | None = None, overrides: Mapping[str, object] | None = None
) -> dict[str, Any]:
    """Trains as `mpstrain train` does. Returns `run_summary.json`, with the run directory added as `log_dir`.

    With no `algorithm` it takes the task's default. `overrides` holds the keys, dotted or nested. The same
    `training.log_dir` resumes a run. Raises Error if the run is refused or fails. On KeyboardInterrupt it waits for a
    checkpoint first.
    """
    if not isinstance(task, str):
        raise keys.invalid(
            "task must be a name, because another process imports it. Save your task in a file, as a notebook does "
            "with %%writefile my_task.py, and give task='my_task:task'."
        )
    _require("algorithm", algorithm, str | None, "a name or None")
    _require("simulator", simulator, str | None, "a name or None")
    request = Request(task, algorithm, simulator, _plain(overrides))
    check_here(request)
    directory = directory_for(request)
    request = request.with_keys({"training.log_dir": str(directory)})
    earlier = records.summary_if_sound(directory)
    report = _run(["train", *request.argv()], _folders_of(task))
    written = records.summary_if_sound(directory)
    # The report may have cut its message short, but a refusal leaves an earlier run's summary alone.
    if report.error and written and written != earlier and written.error:
        raise Error(Reason(written.error.reason), written.error.message)
    _raise_failure(report)
    return records.read_summary(directory).model_dump(mode="json") | {"log_dir": str(directory)}


def probe(overrides: Mapping[str, object] | None = None) -> dict[str, Any]:
    """Tries to prove that two processes here share the GPU through MPS, and returns the evidence.

    `validated` says whether they do. If not, `reason` and `message` say why. `overrides` may choose the GPU.
    """
    report = _run(["probe", *(f"{key}={keys.as_text(value)}" for key, value in _plain(overrides).items())])
    if report.cuda_process_sharing is None:
        _raise_failure(report)
    assert report.cuda_process_sharing
    refusal = {"reason": report.error.reason, "message": report.error.message} if report.error else {}
    return report.cuda_process_sharing.model_dump(mode="json") | refusal


def load_policy(run: str | os.PathLike[str], *, best: bool = False) -> "LoadedPolicy":
    """Returns a torch module, on the CPU, that maps a batch of raw observations to actions in the task's own units.

    Its `spec` is the task's `EnvSpec`. `run` is a run directory or a checkpoint.
    """
    _require("run", run, str | os.PathLike, "the path of a run directory or a checkpoint")
    _require("best", best, bool | int, "True or False")
    import torch

    from mpstrain.results.evaluate import LoadedPolicy
    from mpstrain.run import snapshot

    stored = snapshot.find(Path(run).expanduser(), best=best)
    # Making a network draws its first weights, which must not disturb the caller's random numbers.
    with torch.random.fork_rng(devices=[]):
        return LoadedPolicy(stored.policy(), stored.header.spec).eval()


def _require(argument: str, value: object, kind: UnionType | type, needed: str) -> None:
    if not isinstance(value, kind):
        raise keys.invalid(f"the argument `{argument}` cannot be {value!r:.80}. Give {needed}.")


def _plain(overrides: Mapping[str, object] | None) -> dict[str, object]:
    """Turns paths, and NumPy's numbers and arrays, into what the command line can carry."""
    _require("overrides", overrides, Mapping | None, 'a mapping of keys, as in {"algo.seed": 2}')

    def convert(value: Any) -> object:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise keys.invalid(f"an override cannot be {value!r:.80}. Give a number, a text, a flag, a list or None.")

    return {key: json.loads(json.dumps(value, default=convert)) for key, value in keys.flatten(overrides or {}).items()}


def _folders_of(task: str) -> list[str]:
    """Returns where the caller would find the task's module, which may be in a folder that it added to `sys.path`."""
    found = find_spec(task.partition(":")[0].partition(".")[0]) if find_task(task).needs_own_code else None
    if not found:
        return []
    places = found.submodule_search_locations or [found.origin or ""]
    return [str(Path(place).parent) for place in places if place]


def _run(words: Sequence[str], python_path: Sequence[str] = ()) -> Report:
    path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), *python_path)))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        command = sys.executable, "-P", "-m", "mpstrain", *words, f"--report-file={file}"
        with subprocess.Popen(
            command,
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
        ) as process:
            _relay(process)
        report = records.read_if_sound(Report, file)
    if report is None or report.state not in ("completed", "interrupted", "failed"):
        raise Error(Reason.LEARNER_FAILED, f"the trainer ended with exit code {process.returncode} and gave no result.")
    return report


def _relay(process: "subprocess.Popen[str]") -> None:
    """Copies the trainer's messages to `sys.stderr`, which in a notebook is the cell and not the process's own."""
    assert process.stderr
    try:
        for line in process.stderr:
            print(line, end="", file=sys.stderr, flush=True)
    except BaseException:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(KeyboardInterrupt):
            _relay(process)
        process.wait()
        raise


def _raise_failure(report: Report) -> None:
    if report.error:
        raise Error(Reason(report.error.reason), report.error.message)
