"""Manages a workstation's daemons. Each has a supervisor in the background, and is known by its record."""

import contextlib
import fcntl
import logging
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.api.report import DaemonFailure
from mpstrain.config.keys import invalid
from mpstrain.cuda.nvml import Gpu, canonical_uuid, display_uuid
from mpstrain.mps import discovery
from mpstrain.mps.control import CONTROL_PROGRAM, PIPE_VARIABLE, SERVER_PROGRAM, Control
from mpstrain.mps.discovery import DaemonRecord
from mpstrain.mps.supervisor import new_pipe_directory, ready_server

log = logging.getLogger(__name__)

# A supervisor gives a frozen daemon about half of this to quit.
_STOP_S = 30.0


def start(gpu: Gpu, name: str | None) -> DaemonRecord:
    """Starts a daemon, or returns the one that already serves this GPU unless another name is asked for.

    One that no longer works is replaced.
    """
    if name is not None and not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
        raise invalid(f"--name cannot be {name!r:.80}. Use up to 64 letters, digits, dots and dashes.")
    with _alone():
        for record in _own():
            if record.state() != "live":
                _forget(record)
            elif record.gpu_uuid == gpu.uuid and name in (None, record.name):
                if (state := describe(record)["state"]) == "live":
                    record.save()
                    return record
                log.info("%s is %s at %s, so it is replaced.", record.name, state, record.pipe_directory)
                stop(record, force=True)
            elif record.name == name:
                raise invalid(f"{name} already serves {display_uuid(record.gpu_uuid)}. Choose another name.")
        taken, stem = {record.name for record in _own()}, f"gpu-{gpu.uuid[:8].lower()}"
        names = (stem, *(f"{stem}-{number}" for number in range(2, len(taken) + 2)))
        return _launch(gpu, name or next(free for free in names if free not in taken))


def stop(record: DaemonRecord, *, force: bool) -> None:
    if process := discovery.process_of(record):
        if not force and (clients := describe(record)["client_pids"]):
            raise invalid(f"{record.name} has the clients {clients}, which would fail. End them, or add --force.")
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
            process.resume()
            deadline = time.monotonic() + _STOP_S
            while record.state() == "live":
                if time.monotonic() > deadline:
                    process.kill()
                time.sleep(0.05)
    _forget(record)


def select(name: str | None, *, every: bool = False) -> list[DaemonRecord]:
    found = [record for record in _own() if name in (None, record.name)]
    if name and not found:
        raise MpstrainError(Reason.NO_LIVE_DAEMON, f"you have no daemon {name!r}. `mpstrain mps status` lists them.")
    live = [record.name for record in found if record.state() == "live"]
    if len(live) > 1 and not every:
        raise MpstrainError(Reason.AMBIGUOUS_DAEMON, f"you have the daemons {', '.join(live)}. Choose with --name.")
    return found


def describe(record: DaemonRecord) -> dict[str, object]:
    """Returns the record's fields, together with what its daemon says now."""
    state, server, clients = str(record.state()), None, []
    if state == "live":
        try:
            # The daemon itself is asked, because a cleaner of /tmp may remove plain files and spare the socket.
            control = Control(record.pipe_directory)
            if server := next(iter(control.servers()), None):
                clients = control.clients(server)
                state = "faulted" if control.has_faulted(server) else "live"
        except MpstrainError:
            server = None
        state = state if server else "unreachable"
    return record.model_dump(mode="json") | {"state": state, "server_pid": server, "client_pids": clients}


def known() -> list[DaemonRecord]:
    """Returns all records, and one for each running supervisor whose record was lost or never written."""
    stored = discovery.read_records()
    recorded = {record.pipe_directory for record in stored}
    return stored + [record for record in _stray_supervisors() if record.pipe_directory not in recorded]


def _own() -> list[DaemonRecord]:
    return [record for record in known() if not record.state().startswith("other")]


def _launch(gpu: Gpu, name: str) -> DaemonRecord:
    host, pipe_directory = socket.gethostname(), new_pipe_directory()
    log_directory = discovery.records_folder() / f"{host}-{name}"
    log_directory.mkdir(exist_ok=True)
    failure_file = pipe_directory / "failure.json"
    options = {"gpu": display_uuid(gpu.uuid), "pipe-dir": pipe_directory, "log-dir": log_directory}
    arguments = [f"--{option}={value}" for option, value in (options | {"failure-file": failure_file}).items()]
    with (log_directory / "supervisor.log").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "mpstrain", "mps", "serve", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            start_new_session=True,
        )
    with contextlib.ExitStack() as undo:
        undo.callback(shutil.rmtree, pipe_directory)
        undo.callback(process.wait)
        undo.callback(process.terminate)
        # The supervisor has its own deadlines.
        while not ready_server(pipe_directory):
            if process.poll() is not None and failure_file.exists():
                failure = DaemonFailure.model_validate_json(failure_file.read_bytes())
                raise MpstrainError(Reason(failure.reason), failure.message)
            if process.returncode is not None:
                raise MpstrainError(Reason.DAEMON_FAILED, f"the supervisor ended. See {output.name}.")
            time.sleep(0.05)
        record = DaemonRecord(
            version=1,
            name=name,
            uid=os.getuid(),
            host=host,
            gpu_uuid=gpu.uuid,
            pipe_directory=pipe_directory,
            log_directory=log_directory,
            pid=process.pid,
            start_time=discovery.start_time(process.pid) or "",
        )
        record.save()
        undo.pop_all()
    return record


def _forget(record: DaemonRecord) -> None:
    _kill_programs_at(record.pipe_directory)
    record.path.unlink(missing_ok=True)
    if record.pipe_directory.name.startswith("mpstrain-"):
        shutil.rmtree(record.pipe_directory, ignore_errors=True)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Holds a lock, so that two starts at once do not make two daemons."""
    try:
        discovery.records_folder().mkdir(parents=True, exist_ok=True)
        lock = (discovery.records_folder() / ".lock").open("w")
    except OSError as error:
        raise invalid(f"cannot keep daemon records: {error}. Set XDG_STATE_HOME to a folder of yours.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _stray_supervisors() -> Iterator[DaemonRecord]:
    """Rebuilds the record of each running supervisor from its command line. Its log directory shows that it is ours."""
    host = socket.gethostname()
    for process, words in _own_processes():
        options = dict(word.removeprefix("--").split("=", 1) for word in words if word.startswith("--") and "=" in word)
        logs = Path(options.get("log-dir", ""))
        if (
            words[1:5] == ["-m", "mpstrain", "mps", "serve"]
            and logs.parent == discovery.records_folder()
            and "gpu" in options
        ):
            yield DaemonRecord(
                version=1,
                name=logs.name.removeprefix(f"{host}-"),
                uid=os.getuid(),
                host=host,
                gpu_uuid=canonical_uuid(options["gpu"]),
                pipe_directory=Path(options["pipe-dir"]),
                log_directory=logs,
                pid=process.pid,
                start_time=discovery.start_time(process.pid) or "",
            )


def _kill_programs_at(pipe_directory: Path) -> None:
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
