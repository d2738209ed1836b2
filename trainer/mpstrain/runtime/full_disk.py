"""Recognises a failure that a full disk caused. Trying again there would only fail alike, so the report says so."""

import errno
import shutil
from collections.abc import Iterator
from pathlib import Path

from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import Failure

# With less than this, a task's or a compiler's own writes fail too, with errors of their own.
_NO_ROOM_BYTES = 2**20
_MAY_BE_THE_DISKS = (Reason.STORAGE_FAILED, Reason.LEARNER_FAILED, Reason.COLLECTOR_FAILED)


def failure_of(error: MpstrainError, directory: Path | None = None, needed_bytes: int = 0) -> Failure:
    """Returns the error as a record. `needed_bytes` is what the run's checkpoints take at most, if that is known."""
    codes = set(_system_errors(error))
    if directory is None or not directory.is_dir():
        is_full = bool(codes & {errno.ENOSPC, errno.EDQUOT})
        return Failure(reason=error.reason, message=error.message, disk_full=is_full or None)
    free = shutil.disk_usage(directory).free
    is_full = (
        errno.EDQUOT in codes
        # Where there is room for all that the run needs, some other disk was full.
        or (errno.ENOSPC in codes and free < needed_bytes)
        or (error.reason in _MAY_BE_THE_DISKS and free < _NO_ROOM_BYTES)
    )
    if not is_full:
        return Failure(reason=error.reason, message=error.message)
    room = "has reached its quota" if errno.EDQUOT in codes else f"is full, with {free:,} bytes free"
    need = f" The run's checkpoints need {needed_bytes:,} bytes ({needed_bytes / 2**30:,.2f} GiB) in all."
    message = f"the disk of {directory} {room}.{need if needed_bytes else ''} What failed: {error.message}"
    return Failure(reason=Reason.STORAGE_FAILED, message=message, disk_full=True)


def _system_errors(error: BaseException | None) -> Iterator[int | None]:
    while error:
        if isinstance(error, OSError):
            yield error.errno
        error = error.__context__
