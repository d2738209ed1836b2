"""Keeps the warnings that the package logs, so that a summary can repeat them."""

import contextlib
import logging
from collections.abc import Iterator


class WarningLog(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.seen: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.seen.append(record.getMessage())

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        logging.getLogger("mpstrain").addHandler(self)
        try:
            yield
        finally:
            logging.getLogger("mpstrain").removeHandler(self)
