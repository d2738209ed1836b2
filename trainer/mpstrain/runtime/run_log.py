"""Keeps what a run says in its directory, where it outlives the terminal or the pod."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO

from mpstrain.results import run_files

# A task that prints in every step must not fill the disk. One earlier part of this size is kept too.
_MAX_BYTES = 16 * 2**20
_MAX_LINE = 2**16
_LAST_WORDS_S = 2.0


class _LogFile(RotatingFileHandler):
    def __init__(self, path: Path) -> None:
        super().__init__(
            path, maxBytes=_MAX_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace", delay=True
        )
        formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
        formatter.converter = time.gmtime
        self.setFormatter(formatter)

    def handleError(self, record: logging.LogRecord) -> None:
        """A log that cannot be written is not worth the run, and the terminal has had the same line."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def kept_in(directory: Path) -> Iterator[int]:
    """Appends the block's messages to the log. Yields a descriptor for a child's output, which is shown and kept."""
    logger = logging.getLogger("mpstrain")
    with closing(_LogFile(directory / run_files.LOG)) as file:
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
