"""This is the probe's third step, which finds the daemon that a run is to use, and checks that the run may use it."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.mps import records
from mpstrain.mps.control import LOG_VARIABLE, PIPE_VARIABLE, Control, check_path_length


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
        variables = records.discover(gpu_uuid).variables()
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
