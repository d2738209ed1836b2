"""Keeps a supervisor running, either as a sidecar or around one command."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.report.errors import InputError, MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import DaemonFailure, encode
from mpstrain.devices import nvml, uuids, visibility
from mpstrain.host.stop_signals import stop_signals
from mpstrain.mps.control import MAX_PATH_BYTES
from mpstrain.mps.probe import check_platform
from mpstrain.mps.supervisor import Supervisor

_OTHER_MODES = (
    "The cluster's administrator can choose another gpu.allocation in the chart: inContainer works where "
    "neither dra nor devicePlugin lets two containers see one GPU."
)


def choose_gpu(name: str | None) -> nvml.Gpu:
    """Finds a GPU by its UUID or its index in `nvidia-smi -L`. With no name, it takes the one that is `cuda:0`."""
    check_platform()
    named = {visibility.VISIBLE: name.strip(), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if name else None
    return visibility.resolve(nvml.list_gpus(), 0, named or os.environ)


def sidecar_gpu(name: str | None, gpu_file: Path | None) -> nvml.Gpu:
    try:
        return choose_gpu(gpu_file.read_text() if gpu_file else name)
    except OSError as error:
        raise invalid(f"cannot read the GPU's UUID: {error}. `mpstrain mps pin` writes that file.") from None
    except InputError as error:
        if error.reason != Reason.NO_GPU:
            raise
        found = error.found if isinstance(error, nvml.NoGpuListed) else error.message.rstrip(".")
        raise MpstrainError(Reason.SIDECAR_SEES_NO_GPU, f"{found}. {_OTHER_MODES}") from None


def pin(gpu_file: Path) -> nvml.Gpu:
    """Writes down the one GPU that this container was given."""
    gpus = nvml.list_gpus()
    if len(gpus) > 1:
        raise MpstrainError(
            Reason.GPU_MISMATCH,
            f"this container asked for one GPU and sees {len(gpus)}, so it cannot tell which is the run's. "
            f"{_OTHER_MODES}",
        )
    gpu_file.write_text(uuids.display(gpus[0].uuid))
    return gpus[0]


def serve(supervisor: Supervisor) -> None:
    """Keeps a server running until a signal to stop. Raises MpstrainError if there is no live server any more."""

    def leave(*_: object) -> None:
        for number in stop_signals():
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in stop_signals():
        signal.signal(number, leave)
    with contextlib.suppress(KeyboardInterrupt), supervisor:
        supervisor.wait_for_daemon()
        supervisor.start_server()
        while True:
            time.sleep(0.5)
            supervisor.check()


def run_under(supervisor: Supervisor, command: Sequence[str]) -> int:
    """Runs a command, and returns its exit code as a shell would. The daemon stops only after the command has."""
    if not shutil.which(command[0]):
        raise invalid(f"cannot run {command[0]!r}: it is not a program on PATH.")
    received: list[int] = []
    for number in stop_signals():
        signal.signal(number, lambda got, _: received.append(got))
    with supervisor:
        supervisor.wait_for_daemon()
        supervisor.start_server()
        if received:
            return 128 + received[0]
        child = subprocess.Popen(command, env=os.environ | supervisor.variables)
        while child.poll() is None:
            while received:
                child.send_signal(received.pop(0))
            time.sleep(0.05)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def new_pipe_directory() -> Path:
    """Makes a directory that is private to this user, and short enough for a socket whatever TMPDIR is."""
    fits = len(os.fsencode(tempfile.gettempdir())) < MAX_PATH_BYTES - 30
    return Path(tempfile.mkdtemp(prefix="mpstrain-", dir=None if fits else "/tmp"))


@contextlib.contextmanager
def failure_written_to(path: Path | None) -> Iterator[None]:
    """Writes the block's MpstrainError to `path`. In a pod, that file is the container's termination message."""
    try:
        yield
    except MpstrainError as error:
        if path:
            failure = DaemonFailure(kind="daemon-failure", version=1, reason=error.reason, message=error.message)
            path.write_bytes(encode(failure))
        # Exit 1, whatever the cause: only the operator knows whether this run has work to lose.
        raise MpstrainError(error.reason, error.message) from None
