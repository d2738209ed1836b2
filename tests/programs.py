"""Runs mpstrain as its users do."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

from mpstrain.mps.discovery import start_time
from tests.testbed.cache import REPOSITORY

MPSTRAIN = (sys.executable, "-m", "mpstrain")
# A run of a second or so that still wraps its ring.
TINY = {
    "algo.num_envs": 4,
    "algo.batch_size": 16,
    "algo.replay_buffer_n": 16,
    "algo.learning_starts": 2,
    "algo.updates_per_step": 1,
    "algo.max_iterations": 25,
    "training.no_play": "true",
    "training.export_onnx": "false",
}


def environment(extra=None):
    """A real GPU is hidden, so that the tests mean the same on every machine. None unsets a variable."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    variables = inherited | {"PYTHONPATH": REPOSITORY, "CUDA_VISIBLE_DEVICES": ""} | (extra or {})
    return {name: str(value) for name, value in variables.items() if value is not None}


def mpstrain(*words, code=0, env=None, program=MPSTRAIN, **options):
    """Checks the exit code, unless `code` is None."""
    command = [str(word) for word in (*program, *words)]
    done = subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=1100, **options)
    assert code is None or done.returncode == code, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def started(*words, env=None, program=MPSTRAIN, **options):
    command = [str(word) for word in (*program, *words)]
    with subprocess.Popen(command, env=environment(env), text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()


@contextlib.contextmanager
def own_process():
    """Stands in for a collector's process, which is slow to start: it undoes what loading a task does to this one."""
    path, finders, modules = [*sys.path], [*sys.meta_path], {*sys.modules}
    with contextlib.chdir("."):
        try:
            yield
        finally:
            sys.path[:], sys.meta_path[:] = path, finders
            for name in sys.modules.keys() - modules:
                places = vars(sys.modules[name]).get("__file__") or vars(sys.modules[name]).get("__path__")
                if places == [] or tempfile.gettempdir() in str(places):
                    del sys.modules[name]


def training(run, settings=None, task="pendulum", algo="sac"):
    """The words of a tiny run."""
    keys = TINY | {"training.log_dir": run} | (settings or {})
    return ["train", f"--task={task}", f"--algo={algo}", *(f"{k}={v}" for k, v in keys.items() if v is not None)]


def summary(run):
    return json.loads((run / "run_summary.json").read_text())


def last_report(file):
    """Empty until the trainer has written one."""
    return json.loads(file.read_text() or "{}") if file.exists() else {}


def has_ended(pid):
    return start_time(pid) is None


def is_clean(run):
    found = summary(run)
    ingress, done = found["runtime_manifest"]["replay_ingress"], found["completed_iterations"]
    losses = [ingress[name] for name in ("occupancy", "dropped_batches", "early_returns")]
    counted = ingress["published_sequence"] == ingress["release_sequence"] == done > 0
    return counted and not any(losses) and not found["runtime_manifest"]["shutdown"]["cleanup_errors"]
