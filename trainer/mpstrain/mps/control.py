"""Talks to an MPS control daemon, only ever through NVIDIA's own program and with a deadline, and reads its log.

A connection of our own that stayed silent would freeze the daemon for everyone. The log is mostly the echo of queries.
"""

import fcntl
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from mpstrain.api.errors import MpstrainError, Reason

CONTROL_PROGRAM, SERVER_PROGRAM = "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"
PIPE_VARIABLE, LOG_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"
# This is what is left of a socket address after the daemon's longest socket name.
MAX_PATH_BYTES = 87

_ANSWER_S = 5.0
_QUEUE_S = 30.0
_ATTEMPTS = 4

LOG_FILE = "control.log"

_PREFIX = re.compile(r"^\[[^\]]*\]\s*")
_ECHO = re.compile(
    r"Accepting connection|NEW UI|UI closed|Cmd:get_|[\d.\s]*$|(ACTIVE|INITIALIZING)$|Server \d+ not found"
    r'|Unknown command "get_|User did not send valid'
)
_TAIL_BYTES = 65536


class Control:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.socket = directory / "control"

    def check_health(self) -> None:
        reply = self.ask("get_default_active_thread_percentage")
        if not reply.replace(".", "", 1).isdigit():
            raise self._unreachable(f"gave {reply!r:.80} where a percentage was due. Restart it.")

    def servers(self) -> list[int]:
        return _pids(self.ask("get_server_list"))

    def clients(self, server: int) -> list[int]:
        return _pids(self.ask(f"get_client_list {server}"))

    def has_faulted(self, server: int) -> bool:
        """Returns whether a client's fatal fault has hit the server, which then takes no new one until all have left.

        Driver 535 cannot say.
        """
        return self.ask(f"get_server_status {server}") == "FAULT"

    def ask(self, command: str) -> str:
        """Returns the reply to a command that is safe to repeat. The daemon's own errors come back as replies."""
        # The daemon serves one caller at a time and may give a second an empty reply. Other tools do not
        # take our lock, so neither that nor a refusal is believed at once.
        for attempt in range(1, _ATTEMPTS + 1):
            done = self.send(command)
            if done.returncode == 0 and done.stdout.strip():
                break
            time.sleep(0.01 * attempt)
        if done.returncode:
            raise self._unreachable(f"is gone, and its socket is stale ({done.stderr.strip()[:200]}). Start it again.")
        return done.stdout.strip()

    def send(self, command: str, timeout: float = _ANSWER_S) -> subprocess.CompletedProcess[str]:
        try:
            with self._turn():
                return subprocess.run(
                    [find_program(CONTROL_PROGRAM)],
                    input=f"{command}\n",
                    env=os.environ | {PIPE_VARIABLE: str(self.directory)},
                    capture_output=True,
                    errors="replace",
                    timeout=timeout,
                    # This keeps it out of reach of a terminal's Ctrl-C, which would look like a lost daemon.
                    process_group=0,
                )
        except subprocess.TimeoutExpired as error:
            raise self._unreachable(f"is frozen: no answer in {error.timeout:g} s. Restart it.") from None
        except OSError as error:
            raise self._unreachable(f"cannot be asked: {error}.") from None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        # The directory is the one thing that every caller shares, and locking it needs no right to write.
        descriptor = os.open(self.directory, os.O_RDONLY)
        deadline = time.monotonic() + _QUEUE_S
        try:
            while True:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise subprocess.TimeoutExpired(CONTROL_PROGRAM, _QUEUE_S) from None
                    time.sleep(0.005)
            yield
        finally:
            os.close(descriptor)

    def _unreachable(self, complaint: str) -> MpstrainError:
        return MpstrainError(Reason.DAEMON_UNREACHABLE, f"the MPS daemon at {self.directory} {complaint}")


def find_program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise MpstrainError(
        Reason.MPS_PROGRAMS_MISSING,
        f"{name} is not on PATH. It comes with NVIDIA's driver (nvidia-compute-utils on Ubuntu); a "
        "container gets it from the container toolkit, with the capability `compute`.",
    )


def check_path_length(directory: Path, reason: Reason) -> None:
    if (size := len(os.fsencode(directory))) > MAX_PATH_BYTES:
        raise MpstrainError(
            reason,
            f"the pipe directory {directory} has {size} bytes, and an MPS daemon cannot use more than "
            f"{MAX_PATH_BYTES}. Choose a shorter one.",
        )


def server_process(pid: int) -> psutil.Process | None:
    """Returns the server's process, or None if it has ended or if its PID belongs to another PID namespace."""
    try:
        process = psutil.Process(pid)
        return process if any(Path(word).name == SERVER_PROGRAM for word in process.cmdline()) else None
    except psutil.Error:
        return None


def _pids(reply: str) -> list[int]:
    """Returns the PIDs in a reply. The list is empty for an error such as `Server 1 not found`."""
    words = reply.split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def log_text(line: str) -> str:
    return _PREFIX.sub("", line).strip()


def is_echo(line: str) -> bool:
    return bool(_ECHO.match(log_text(line)))


def server_failure(lines: Iterable[str]) -> str | None:
    """Returns the newest cause that a server gave for not starting."""
    causes = [line.partition("Failed to start :")[2].strip() for line in lines if "Failed to start :" in line]
    return causes[-1] if causes else None


def logged_server_failure(directory: Path | None) -> str | None:
    lines: list[str] = []
    for path in (directory / LOG_FILE, directory / "server.log") if directory else ():
        try:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
                lines += file.read().decode(errors="replace").splitlines()
        except OSError:
            continue
    return server_failure(lines)
