"""Takes a run directory for one writer, keeps its log there, and follows it if it is moved while the run goes on.

What a previous attempt has left in it is resumed, and never overwritten. A refusal leaves it as it was.
"""

import fcntl
import logging
import os
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO

from mpstrain.api.errors import InputError, MpstrainError, Reason
from mpstrain.api.report import Summary
from mpstrain.config.config import Config
from mpstrain.config.keys import invalid
from mpstrain.config.registry import find_task
from mpstrain.config.request import Request
from mpstrain.host.files import write_atomically
from mpstrain.run import layout, records

log = logging.getLogger(__name__)

_RESULTS = (layout.BEST_POLICY, layout.ONNX, layout.DESCRIPTION)

# A task that prints in every step must not fill the disk. One earlier part of this size is kept too.
_MAX_BYTES = 16 * 2**20
_MAX_LINE = 2**16
_MOST_HELD_LINES = 10_000
_LAST_WORDS_S = 2.0


class RunDirectory:
    """Holds the directory's lock, which ends with the process, so that a killed run never blocks the next."""

    # These are the path as it was given, the same with its links resolved, and one that follows a rename.
    _path: Path
    _resolved: Path
    _pinned: Path

    def __init__(self, path: Path) -> None:
        self._descriptors: list[int] = []
        self._following = threading.Lock()
        self._config: Config | None = None
        self._copies: Mapping[str, bytes] = {}
        self._take(path)
        self.has_earlier_work = bool(layout.checkpoints(path)) or (path / layout.MEMBERS).exists()
        # Until this is true, nothing is written, not even the log.
        self.is_taken_over = False

    def take_over(self) -> None:
        """From now on the directory tells of this attempt."""
        if not self.is_taken_over:
            self.is_taken_over = True
            set_summary_aside(self.path)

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
        if self._config and not (self.path / layout.CONFIG).exists():
            self.record(self._config, self._copies)
        return self._pinned

    def record(self, config: Config, copies: Mapping[str, bytes]) -> None:
        """Writes the copies of the task's files that are not there yet, and then the config that names them."""
        self._config, self._copies = config, copies
        for name, data in copies.items():
            file = self.path / layout.INPUTS / name
            if not file.is_file() or file.read_bytes() != data:
                file.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(file, data)
        records.write_config(self.path, config)

    @property
    def can_be_resumed(self) -> bool:
        return (self.path / layout.CONFIG).exists()

    def write_summary(self, summary: Summary) -> None:
        self.take_over()
        records.write(summary, self.path / layout.SUMMARY)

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
def claim(request: Request) -> Iterator[RunDirectory]:
    path = directory_for(request)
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


def named_directory(request: Request) -> Path | None:
    return Path(request.training.log_dir).expanduser().absolute() if request.training.log_dir else None


def directory_for(request: Request) -> Path:
    """Returns the directory that the request names, or else makes a new one under runs/."""
    if named := named_directory(request):
        return named
    parent = Path("runs").absolute()
    # The algorithm of a user's own task may not be known until that is imported.
    name = request.task if find_task(request.task).needs_own_code else f"{request.task}-{request.likely_algorithm()}"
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


def previous_config(directory: Path | None) -> Config | None:
    """Returns the configuration of the checkpoints that are there, if any are."""
    if directory and layout.checkpoints(directory):
        return records.read_config(directory)
    return None


def refuse_to_start_over(directory: Path) -> None:
    """Raises InputError for a sweep's directory, and for one that has results and no checkpoint to go on from.

    An attempt that ended before its first checkpoint leaves only its configuration, metrics and summary, and the next
    may start afresh.
    """
    if (directory / layout.MEMBERS).exists():
        raise invalid(f"{directory} holds a sweep. Go on with it by --resume, or choose another training.log_dir.")
    if layout.checkpoints(directory):
        return
    found = [name for name in _RESULTS if (directory / name).is_file()]
    found += [path.relative_to(directory).as_posix() for path in (directory / layout.CHECKPOINTS).glob("[!.]*")]
    found += [name for name in (layout.SUMMARY, layout.EARLIER_SUMMARY) if _tells_of_results(directory / name)]
    if (directory / layout.CONFIG).exists() and not records.config_if_sound(directory):
        found.append(layout.CONFIG)
    if found:
        raise InputError(
            Reason.CHECKPOINT_UNREADABLE,
            f"{directory} holds earlier work ({', '.join(found[:4])}) but no checkpoint to go on from, and starting "
            f"over would overwrite it. Put its {layout.CHECKPOINTS}/ back, or choose another training.log_dir.",
        )


def set_summary_aside(directory: Path) -> None:
    """A new attempt may be killed before it writes its own summary, and the old one must not stand for it then."""
    path = directory / layout.SUMMARY
    summary = records.read_if_sound(Summary, path)
    if summary and not summary.completed_iterations:
        # An attempt that never trained must not displace the evidence of the one that did the work.
        path.unlink()
    elif path.exists():
        path.replace(directory / layout.EARLIER_SUMMARY)


def _tells_of_results(path: Path) -> bool:
    """A summary that cannot be read counts too, since it may be another program's."""
    summary = records.read_if_sound(Summary, path)
    return bool(summary.policy_sha256 or summary.status == "completed") if summary else path.exists()


class _LogFile(RotatingFileHandler):
    def __init__(self, path: Path, may_write: Callable[[], bool]) -> None:
        self._may_write, self._held = may_write, deque[logging.LogRecord](maxlen=_MOST_HELD_LINES)
        super().__init__(
            path, maxBytes=_MAX_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace", delay=True
        )
        formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
        formatter.converter = time.gmtime
        self.setFormatter(formatter)

    def emit(self, record: logging.LogRecord) -> None:
        self._held.append(record)
        self._write_held()

    def _write_held(self) -> None:
        while self._held and self._may_write():
            super().emit(self._held.popleft())

    def handleError(self, record: logging.LogRecord) -> None:
        """A log that cannot be written is not worth the run, and the terminal has had the same line."""

    def close(self) -> None:
        self._write_held()
        with suppress(OSError):
            super().close()


@contextmanager
def logging_to(directory: Path, may_write: Callable[[], bool] = lambda: True) -> Iterator[int]:
    """Appends the block's messages to the log, once it may.

    Yields a descriptor for a child's output, which is shown and kept.
    """
    logger = logging.getLogger("mpstrain")
    with closing(_LogFile(directory / layout.LOG, may_write)) as file:
        reading, writing = os.pipe()
        output = os.fdopen(reading, encoding="utf-8", errors="backslashreplace", newline="")
        copying = threading.Thread(target=_copy, args=(output, file), name="log", daemon=True)
        copying.start()
        logger.addHandler(file)
        try:
            yield writing
        finally:
            logger.removeHandler(file)
            os.close(writing)
            copying.join(_LAST_WORDS_S)


def _copy(output: IO[str], file: logging.Handler) -> None:
    with output:
        while line := output.readline(_MAX_LINE):
            print(line, end="", file=sys.stderr, flush=True)
            file.handle(logging.makeLogRecord({"levelname": "COLLECTOR", "msg": line.rstrip()}))
