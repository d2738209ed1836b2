"""Finds what an accident has left of the daemons that `mpstrain mps start` started for this user."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from mpstrain.devices import uuids
from mpstrain.mps import records
from mpstrain.mps.control import CONTROL_PROGRAM, PIPE_VARIABLE, SERVER_PROGRAM
from mpstrain.mps.records import DaemonRecord


def supervisors() -> Iterator[DaemonRecord]:
    """Rebuilds the record of each running supervisor from its command line. Its log directory shows that it is ours."""
    host = socket.gethostname()
    for process, words in _own_processes():
        options = dict(word.removeprefix("--").split("=", 1) for word in words if word.startswith("--") and "=" in word)
        logs = Path(options.get("log-dir", ""))
        if words[1:5] == ["-m", "mpstrain", "mps", "serve"] and logs.parent == records.folder() and "gpu" in options:
            yield DaemonRecord(
                version=1,
                name=logs.name.removeprefix(f"{host}-"),
                uid=os.getuid(),
                host=host,
                gpu_uuid=uuids.canonical(options["gpu"]),
                pipe_directory=Path(options["pipe-dir"]),
                log_directory=logs,
                pid=process.pid,
                start_time=records.start_time(process.pid) or "",
            )


def kill_programs_at(pipe_directory: Path) -> None:
    """Kills the daemon and the server of this directory, which may have outlived their supervisor."""
    for process, words in _own_processes():
        with contextlib.suppress(psutil.Error):
            is_mps = any(Path(word).name in (CONTROL_PROGRAM, SERVER_PROGRAM) for word in words)
            if is_mps and process.environ().get(PIPE_VARIABLE) == str(pipe_directory):
                process.kill()


def _own_processes() -> Iterator[tuple[psutil.Process, list[str]]]:
    for process in psutil.process_iter(["uids", "cmdline"]):
        if process.info["uids"] and process.info["uids"].real == os.getuid():
            yield process, process.info["cmdline"] or []
