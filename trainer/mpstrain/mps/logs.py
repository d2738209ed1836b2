"""Finds what matters in the daemon's log, which is mostly the echo of queries."""

import re
from collections.abc import Iterable
from pathlib import Path

LOG_FILE = "control.log"

_PREFIX = re.compile(r"^\[[^\]]*\]\s*")
_ECHO = re.compile(
    r"Accepting connection|NEW UI|UI closed|Cmd:get_|[\d.\s]*$|(ACTIVE|INITIALIZING)$|Server \d+ not found"
    r'|Unknown command "get_|User did not send valid'
)
_TAIL_BYTES = 65536


def text_of(line: str) -> str:
    return _PREFIX.sub("", line).strip()


def is_echo(line: str) -> bool:
    return bool(_ECHO.match(text_of(line)))


def server_failure(lines: Iterable[str]) -> str | None:
    """Returns the newest cause that a server gave for not starting."""
    causes = [line.partition("Failed to start :")[2].strip() for line in lines if "Failed to start :" in line]
    return causes[-1] if causes else None


def logged_server_failure(directory: Path | None) -> str | None:
    lines: list[str] = []
    for path in (directory / LOG_FILE, directory / "server.log") if directory else ():
        try:
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
                lines += file.read().decode(errors="replace").splitlines()
        except OSError:
            continue
    return server_failure(lines)
