"""Takes a run directory for one writer, and follows it if it is moved while the run goes on."""

import fcntl
import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from mpstrain.contract.config.registry import find_task
from mpstrain.contract.config.settings import TrainConfig
from mpstrain.contract.report.errors import InputError, MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.host.files import write_atomically
from mpstrain.results import run_files
from mpstrain.results.run_files import RunConfig

log = logging.getLogger(__name__)


class RunDirectory:
    """Holds the directory's lock, which ends with the process, so that a killed run never blocks the next."""

    # These are the path as it was given, the same with its links resolved, and one that follows a rename.
    _path: Path
    _resolved: Path
    _pinned: Path

    def __init__(self, path: Path) -> None:
        self._descriptors: list[int] = []
        self._following = threading.Lock()
        self._config: RunConfig | None = None
        self._take(path)

    @property
    def path(self) -> Path:
        """Returns where the directory is now. One that was deleted, or moved to another disk, is made again."""
        with self._following:
            now = self._pinned.resolve()
            if not now.is_dir():
                self._make_again()
            elif now != self._resolved:
                log.info("the run directory has moved to %s", now)
                self._path = self._resolved = now
            return self._path

    def for_writing(self) -> Path:
        """Returns a path to the directory that stays right even if the directory is renamed during a long write."""
        if self._config and not (self.path / run_files.CONFIG).exists():
            self.record(self._config)
        return self._pinned

    def record(self, config: RunConfig) -> None:
        self._config = config
        write_atomically(self.path / run_files.CONFIG, config.model_dump_json(indent=2).encode())

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _take(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        lock = os.open(path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(lock)
            raise
        directory = os.open(path, os.O_RDONLY)
        self._descriptors += [lock, directory]
        self._path, self._resolved = path, path.resolve()
        # Linux keeps this link up to date. Elsewhere, a renamed directory is made again under its old name.
        self._pinned = Path(f"/proc/self/fd/{directory}") if sys.platform == "linux" else path

    def _make_again(self) -> None:
        gone = self._pinned = self._path
        self.close()
        # If this fails, so does the write that asked, and that one names the cause.
        with suppress(OSError):
            try:
                self._take(gone)
            except BlockingIOError:
                self._take(_new_directory(gone.parent, gone.name))
            log.warning("the run directory %s was gone, so the run goes on in a new one: %s", gone, self._path)


@contextmanager
def claimed(config: TrainConfig) -> Iterator[RunDirectory]:
    path = named_directory(config) or new_under_runs(config)
    try:
        directory = RunDirectory(path)
    except BlockingIOError:
        # This is no InputError, because the other writer may be this run's last pod, still on its way out.
        raise MpstrainError(
            Reason.RUN_DIRECTORY_BUSY,
            f"another trainer is writing to {path}. Stop it, or choose another training.log_dir.",
        ) from None
    except OSError as error:
        raise _unwritable(path, error) from None
    with closing(directory):
        yield directory


def named_directory(config: TrainConfig) -> Path | None:
    return Path(config.training.log_dir).expanduser().absolute() if config.training.log_dir else None


def new_under_runs(config: TrainConfig) -> Path:
    parent = Path("runs").absolute()
    # The algorithm of a user's own task may not be known until that is imported.
    name = config.task if find_task(config.task).needs_own_code else f"{config.task}-{config.algorithm}"
    try:
        return _new_directory(parent, "".join(c if c.isalnum() else "-" for c in name))
    except OSError as error:
        raise _unwritable(parent, error) from None


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(
        Reason.STORAGE_FAILED, f"cannot write to {path}: {error.strerror}. Choose another training.log_dir."
    )


def _new_directory(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix=f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-", dir=parent))
    path.chmod(parent.stat().st_mode & 0o777)
    return path
