"""Runs one control daemon on one GPU, as a sidecar or around one command. It is ready only with a sound server."""

import collections
import contextlib
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

from mpstrain.api.errors import InputError, MpstrainError, Reason
from mpstrain.api.report import DaemonFailure, encode
from mpstrain.config.keys import invalid
from mpstrain.cuda import nvml, visibility
from mpstrain.cuda.nvml import Gpu, display_uuid
from mpstrain.host.process import stop_signals
from mpstrain.mps.control import (
    CONTROL_PROGRAM,
    LOG_FILE,
    LOG_VARIABLE,
    MAX_PATH_BYTES,
    PIPE_VARIABLE,
    SERVER_PROGRAM,
    Control,
    check_path_length,
    find_program,
    is_echo,
    log_text,
    server_failure,
    server_process,
)
from mpstrain.mps.probe import check_platform

log = logging.getLogger(__name__)

START_S = 90.0
_READY_FILE = "mpstrain-ready.json"
# A server that is about to die is listed too. Where the driver has no status to ask for, we wait it out.
_SETTLE_S = 3.0
# A server may stay INITIALIZING until its first client, and in a pod no client starts before we are ready.
# One that is still alive by then counts as ready. The trainer's probe has the last word.
_INITIALIZING_S = 15.0
# After a fault the server recovers once its clients have left. One of ours that hangs leaves within 90 s.
_RECOVER_S = 120.0
_STATUS_S = 5.0
_QUIT_S = 5
_MAX_LOG_BYTES = 2**20
# A supervisor that is killed cannot clean up. Its end closes this program's input, which then ends the daemon's group.
_REAPER = "import os, sys; sys.stdin.read(); os.killpg(int(sys.argv[1]), 9)"

_OTHER_MODES = (
    "The cluster's administrator can choose another gpu.allocation in the chart: inContainer works where "
    "neither dra nor devicePlugin lets two containers see one GPU."
)


class Supervisor:
    def __init__(self, gpu: Gpu, pipe_directory: Path, log_directory: Path) -> None:
        self.gpu = gpu
        self.control = Control(pipe_directory.absolute())
        self.server = 0
        self.variables = {
            PIPE_VARIABLE: str(self.control.directory),
            LOG_VARIABLE: str(log_directory.absolute()),
            visibility.VISIBLE: display_uuid(gpu.uuid),
        }
        self._log_file = log_directory / LOG_FILE
        self._lines: collections.deque[str] = collections.deque(maxlen=50)
        self._listening = threading.Event()
        self._next_status = 0.0
        self._faulted_at: float | None = None

    def __enter__(self) -> Self:
        check_path_length(self.control.directory, Reason.DAEMON_FAILED)
        find_program(SERVER_PROGRAM)
        try:
            for directory in (self.control.directory, self._log_file.parent):
                directory.mkdir(parents=True, exist_ok=True)
            self._log_file.touch()
        except OSError as error:
            raise MpstrainError(Reason.DAEMON_FAILED, f"{error}. Choose a directory that you can write.") from None
        self._daemon = subprocess.Popen(
            [find_program(CONTROL_PROGRAM), "-f"],
            env=os.environ | self.variables | {"CUDA_MPS_PROTOCOL_VERSION": "2"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            # The daemon must outlast its clients, so a terminal's Ctrl-C must not reach it.
            start_new_session=True,
        )
        self._reaper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _REAPER, str(self._daemon.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # An undrained pipe hangs the daemon after a few hundred queries.
        self._drain = threading.Thread(target=self._read_log, daemon=True)
        self._drain.start()
        return self

    def __exit__(self, *_: object) -> None:
        # If our daemon never listened, the socket and the ready file are another daemon's.
        if self._listening.is_set():
            (self.control.directory / _READY_FILE).unlink(missing_ok=True)
            with contextlib.suppress(MpstrainError, subprocess.TimeoutExpired):
                if self._daemon.poll() is None:
                    # SIGTERM would end it with no clean-up.
                    self.control.send(f"quit -t {_QUIT_S}", timeout=_QUIT_S + 2)
                    self._daemon.wait(_QUIT_S + 2)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._daemon.pid, signal.SIGKILL)
        self._reaper.kill()
        self._reaper.communicate()
        self._daemon.wait()
        self._drain.join(2)

    def wait_for_daemon(self) -> None:
        self._wait("the MPS daemon did not listen", self._listening.is_set)
        (self.control.directory / _READY_FILE).unlink(missing_ok=True)
        self._wait("the MPS daemon did not answer", self._answers)

    def start_server(self) -> None:
        """Starts a server and waits until it is ready. If it fails, the MpstrainError gives the server's own cause."""
        self.control.send(f"start_server -uid {os.getuid()}", timeout=START_S)
        first_seen: dict[int, float] = {}

        def settled() -> bool:
            self._check_server_log()
            for server in self.control.servers():
                self.server = server
                listed_for = time.monotonic() - first_seen.setdefault(self.server, time.monotonic())
                status = self.control.ask(f"get_server_status {self.server}")
                if status == "INITIALIZING":
                    logged = any(f"NEW SERVER {server}: Ready" in line for line in list(self._lines))
                    return logged or listed_for > _INITIALIZING_S
                return status == "ACTIVE" or (status != "FAULT" and listed_for > _SETTLE_S)
            return False

        self._wait("no MPS server got ready", settled, Reason.SERVER_UNAVAILABLE)
        self._server_is_visible = server_process(self.server) is not None
        ready = {"server_pid": self.server, "gpu_uuid": self.gpu.uuid}
        (self.control.directory / _READY_FILE).write_text(json.dumps(ready))
        log.info("MPS server %d is ready on %s, at %s", self.server, self.gpu, self.control.directory)

    def check(self) -> None:
        """Raises MpstrainError if the daemon or its server has ended, or a fault of the server lasts."""
        self._check_daemon()
        if not (server_process(self.server) if self._server_is_visible else self.server in self.control.servers()):
            raise self._failure(Reason.SERVER_UNAVAILABLE, f"the MPS server (PID {self.server}) ended")
        if time.monotonic() >= self._next_status:
            self._check_status()
            self._next_status = time.monotonic() + _STATUS_S

    def _check_status(self) -> None:
        try:
            faulted = self.control.has_faulted(self.server)
        except MpstrainError:
            # A daemon that is busy is no reason to end its clients.
            return
        if not faulted:
            if self._faulted_at is not None:
                log.info("MPS server %d has recovered", self.server)
            self._faulted_at = None
        elif self._faulted_at is None:
            log.warning("a client's GPU fault hit MPS server %d. It recovers once its clients have left.", self.server)
            self._faulted_at = time.monotonic()
        elif time.monotonic() - self._faulted_at > _RECOVER_S:
            raise MpstrainError(
                Reason.SERVER_UNAVAILABLE,
                f"the MPS server (PID {self.server}) did not recover from a GPU fault in {_RECOVER_S:g} s. "
                f"End its clients {self.control.clients(self.server)}, and start the daemon again.",
            )

    def _wait(self, complaint: str, done: Callable[[], bool], reason: Reason = Reason.DAEMON_FAILED) -> None:
        deadline = time.monotonic() + START_S
        while not done():
            self._check_daemon()
            if time.monotonic() > deadline:
                raise self._failure(reason, f"{complaint} in {START_S:g} s")
            time.sleep(0.05)

    def _answers(self) -> bool:
        with contextlib.suppress(MpstrainError):
            self.control.check_health()
            return True
        return False

    def _check_daemon(self) -> None:
        if (code := self._daemon.poll()) is not None:
            self._drain.join(1)
            raise self._failure(Reason.DAEMON_FAILED, f"the MPS daemon ended with status {code}")

    def _check_server_log(self) -> None:
        lines = list(self._lines)
        if any("exited with status" in line for line in lines):
            cause = server_failure(lines) or log_text(lines[-1])
            raise MpstrainError(
                Reason.SERVER_UNAVAILABLE,
                f'the MPS daemon runs, but its server could not start on {self.gpu}: "{cause}". '
                "Check the GPU with `nvidia-smi`, and that no other MPS daemon holds it.",
            )

    def _failure(self, reason: Reason, found: str) -> MpstrainError:
        said = f'Its last log line: "{log_text(self._lines[-1])}".' if self._lines else "It logged nothing."
        return MpstrainError(reason, f"{found}. {said}")

    def _read_log(self) -> None:
        assert self._daemon.stdout is not None
        with self._daemon.stdout as output:
            for line in output:
                if "Starting control daemon" in line:
                    self._listening.set()
                if is_echo(line):
                    continue
                self._lines.append(line)
                log.debug("%s", line.rstrip())
                # The file's size is capped, because in a pod it is in memory.
                with contextlib.suppress(OSError):
                    full = self._log_file.stat().st_size > _MAX_LOG_BYTES
                    with self._log_file.open("w" if full else "a") as file:
                        file.write(line)


def ready_server(pipe_directory: Path) -> int | None:
    """Returns the PID of the server that a supervisor has declared ready there, if it is still there and sound."""
    try:
        server: int = json.loads((pipe_directory / _READY_FILE).read_text())["server_pid"]
        control = Control(pipe_directory)
        return server if server in control.servers() and not control.has_faulted(server) else None
    except (OSError, ValueError, MpstrainError):
        return None


def choose_gpu(name: str | None) -> nvml.Gpu:
    """Finds a GPU by its UUID or its index in `nvidia-smi -L`. With no name, it takes the one that is `cuda:0`."""
    check_platform()
    named = {visibility.VISIBLE: name.strip(), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if name else None
    return visibility.resolve(nvml.list_gpus(), 0, named or os.environ)


def sidecar_gpu(name: str | None) -> nvml.Gpu:
    try:
        return choose_gpu(name)
    except InputError as error:
        if error.reason != Reason.NO_GPU:
            raise
        found = error.found if isinstance(error, nvml.NoGpuListed) else error.message.rstrip(".")
        raise MpstrainError(Reason.SIDECAR_SEES_NO_GPU, f"{found}. {_OTHER_MODES}") from None


def hand_over(gpu: nvml.Gpu, folder: Path) -> None:
    """Writes the env files from which the kubelet gives the trainer's container this one's GPU."""
    if (count := len(nvml.list_gpus())) > 1:
        raise MpstrainError(
            Reason.GPU_MISMATCH,
            f"this container asked for one GPU and sees {count}, so it cannot tell which is the run's. {_OTHER_MODES}",
        )
    # The toolkit takes the form that it took for this container. Under CDI the variable says `void`, and names none.
    uuid, own = display_uuid(gpu.uuid), os.environ.get("NVIDIA_VISIBLE_DEVICES", "")
    value = own if own.endswith(uuid) else uuid if own.isdigit() else f"runtime.nvidia.com/gpu={uuid}"
    # Kubernetes 1.34 would keep the quotes that later versions demand.
    (folder / "bare.env").write_text(f"GPU={value}\n")
    (folder / "quoted.env").write_text(f"GPU='{value}'\n")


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
