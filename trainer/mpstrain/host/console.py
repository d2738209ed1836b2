"""Keeps a run alive when its terminal closes, its pipe breaks, its log's disk fills, or its reader stops reading."""

import contextlib
import io
import logging
import os
import select
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

_PATIENCE_S = 5.0


class _Lossy(io.FileIO):
    """Drops what it cannot write. Once a reader has kept it waiting, it waits no more until that reader is back."""

    _reader_is_stuck = False

    def write(self, data: Any, /) -> int:
        with contextlib.suppress(OSError):
            self._reader_is_stuck = not select.select([], [self], [], 0 if self._reader_is_stuck else _PATIENCE_S)[1]
            if not self._reader_is_stuck:
                # A pipe that is ready is sure to take only this much without blocking.
                return super().write(data[: select.PIPE_BUF]) or len(data)
        return len(data)


def lossy(stream: TextIO | None) -> TextIO:
    """Returns a stream to the same place, whose writes never fail and never wait for long."""
    if stream is None:
        # The process was started with this stream closed.
        return Path(os.devnull).open("w")
    raw = _Lossy(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, "backslashreplace", line_buffering=True)


@contextlib.contextmanager
def results_alone() -> Iterator[TextIO]:
    """Yields the real standard output. For good, all else that is printed goes to standard error, from C code too."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        yield results


class WarningLog(logging.Handler):
    def __init__(self, on_warning: Callable[[], object] = lambda: None) -> None:
        super().__init__(logging.WARNING)
        self._on_warning = on_warning
        self.seen: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.seen.append(record.getMessage())
        self._on_warning()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        logging.getLogger("mpstrain").addHandler(self)
        try:
            yield
        finally:
            logging.getLogger("mpstrain").removeHandler(self)
