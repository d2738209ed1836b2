"""Finds the daemon that a run is to use, and checks that the run may use it.

`mpstrain mps start` leaves a record of each daemon, so that a trainer can find its own with no variable set.
"""

import logging
import os
import socket
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import platformdirs
import psutil
from pydantic import ValidationError

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.api.report import GpuUuid, Record
from mpstrain.cuda.nvml import display_uuid
from mpstrain.host.files import write_atomically
from mpstrain.mps.control import LOG_VARIABLE, PIPE_VARIABLE, Control, check_path_length

log = logging.getLogger(__name__)

State = Literal["live", "ended", "pid-reused", "other-host", "other-user"]


class DaemonRecord(Record):
    version: Literal[1]
    name: str
    uid: int
    host: str
    gpu_uuid: GpuUuid
    pipe_directory: Path
    log_directory: Path
    # These two identify the process of `mpstrain mps serve`, which ends when its daemon does.
    pid: int
    start_time: str

    @property
    def path(self) -> Path:
        # A home folder may be shared among hosts.
        return records_folder() / f"{self.host}-{self.name}.json"

    def state(self) -> State:
        if self.host != socket.gethostname():
            return "other-host"
        if self.uid != os.getuid():
            return "other-user"
        started = start_time(self.pid)
        return "ended" if started is None else "live" if started == self.start_time else "pid-reused"

    def variables(self) -> dict[str, str]:
        return {PIPE_VARIABLE: str(self.pipe_directory), LOG_VARIABLE: str(self.log_directory)}

    def save(self) -> None:
        write_atomically(self.path, self.model_dump_json(indent=2).encode())


def records_folder() -> Path:
    return platformdirs.user_state_path("mpstrain") / "daemons"


def start_time(pid: int) -> str | None:
    """Returns when a process started, or None if it has ended.

    The time is given as this boot's ID and the ticks since, which unlike a date do not move when the clock is set.
    """
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
    return None if state == "Z" else f"{boot}/{fields[18]}"


def read_records() -> list[DaemonRecord]:
    records = []
    for path in sorted(records_folder().glob("*.json")):
        try:
            records.append(DaemonRecord.model_validate_json(path.read_bytes()))
        except (OSError, ValidationError):
            log.warning("skipping the daemon record %s, which is damaged or from a newer mpstrain.", path)
    return records


def discover(gpu_uuid: str) -> DaemonRecord:
    """Returns this user's live daemon for that GPU. Raises MpstrainError unless there is exactly one."""
    gpu, records = display_uuid(gpu_uuid), [(record, record.state()) for record in read_records()]
    states = {state: record for record, state in records if record.gpu_uuid == gpu_uuid}
    live = [record for record, state in records if state == "live" and record.gpu_uuid == gpu_uuid]
    if len(live) == 1:
        return live[0]
    if live:
        raise MpstrainError(
            Reason.AMBIGUOUS_DAEMON,
            f"{len(live)} MPS daemons are running for {gpu}: {', '.join(record.name for record in live)}. "
            'Choose one with `eval "$(mpstrain mps env --name NAME)"`, or stop the others.',
        )
    if foreign := states.get("other-user") or states.get("other-host"):
        raise MpstrainError(
            Reason.DAEMON_OWNER_MISMATCH,
            f"the daemon for {gpu} was started by uid {foreign.uid} on {foreign.host}, and this is uid "
            f"{os.getuid()} on {socket.gethostname()}. Start your own with `mpstrain mps start`.",
        )
    notes = [f"{r.name} serves {display_uuid(r.gpu_uuid)}." for r, state in records if state == "live"]
    if gone := states.get("pid-reused"):
        notes.append(f"{gone.name} has ended, and its PID {gone.pid} is now another process's.")
    elif gone := states.get("ended"):
        notes.append(f"{gone.name} has ended; its log is in {gone.log_directory}.")
    found = f"no MPS daemon is running for {gpu} as uid {os.getuid()}."
    fix = f"Start one with `mpstrain mps start --gpu {gpu}`."
    raise MpstrainError(Reason.NO_LIVE_DAEMON, " ".join([found, *notes, fix]))


def process_of(record: DaemonRecord) -> psutil.Process | None:
    try:
        return psutil.Process(record.pid) if record.state() == "live" else None
    except psutil.NoSuchProcess:
        return None


@dataclass(frozen=True)
class Daemon:
    control: Control
    # The identity changes when another daemon takes the directory.
    identity: str
    variables: dict[str, str]

    @property
    def log_directory(self) -> Path | None:
        return Path(self.variables[LOG_VARIABLE]) if LOG_VARIABLE in self.variables else None


def find_daemon(gpu_uuid: str) -> Daemon:
    """Finds and checks the daemon that the environment names, or else the one that is recorded for this GPU.

    NVIDIA's default directory is never tried, because in a container it may be the host's.
    """
    explicit = bool(os.environ.get(PIPE_VARIABLE))
    if explicit:
        variables = {name: os.environ[name] for name in (PIPE_VARIABLE, LOG_VARIABLE) if os.environ.get(name)}
    else:
        variables = discover(gpu_uuid).variables()
    control = Control(Path(variables[PIPE_VARIABLE]))
    check_path_length(control.directory, Reason.CONTROL_PIPE_MISSING)
    found = _examine(control.socket)
    # Root's daemon serves any user, but joining it must be the user's own choice.
    if found.st_uid != os.getuid() and not (explicit and found.st_uid == 0):
        raise MpstrainError(
            Reason.DAEMON_OWNER_MISMATCH,
            f"the MPS daemon at {control.directory} belongs to uid {found.st_uid}, and serves nobody else. "
            f"This is uid {os.getuid()}: run as that user, or start your own with `mpstrain mps start`.",
        )
    control.check_health()
    return Daemon(control, identity(control.socket), variables)


def identity(socket: Path) -> str:
    """Names the socket by its device too, because each pod's own file system hands out the same inode numbers."""
    found = _examine(socket)
    return f"uid {found.st_uid}, socket {found.st_dev}:{found.st_ino} made at {found.st_mtime_ns}"


def _examine(socket: Path) -> os.stat_result:
    denied = MpstrainError(
        Reason.CONTROL_PIPE_DENIED,
        f"uid {os.getuid()} may not use {socket}. Check its mode, and that of each folder above it.",
    )
    try:
        found = socket.stat()
    except PermissionError:
        raise denied from None
    except OSError:
        found = None
    if found is None or not (stat.S_ISSOCK(found.st_mode) or stat.S_ISFIFO(found.st_mode)):
        raise MpstrainError(
            Reason.CONTROL_PIPE_MISSING,
            f"{socket} {'is not a socket' if found else 'does not exist'}, so no MPS daemon serves that "
            f"directory. Start one there, or unset {PIPE_VARIABLE} and run `mpstrain mps start`.",
        )
    if not os.access(socket, os.R_OK | os.W_OK):
        raise denied
    return found
