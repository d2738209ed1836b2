"""All commands share these rules: messages go to stderr, results to stdout, and a named failure takes one line."""

import json
import logging
import math
import sys
from collections.abc import Mapping
from typing import Annotated, TextIO

import typer

from mpstrain.api.errors import MpstrainError
from mpstrain.config.keys import invalid

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        # sys.stderr is looked up each time, because a progress bar replaces it.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def new_app(purpose: str) -> typer.Typer:
    return typer.Typer(
        help=purpose,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run_app(app: typer.Typer) -> None:
    log = logging.getLogger("mpstrain")
    log.addHandler(_Messages())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app()
    except MpstrainError as error:
        log.error("%s", error)
        sys.exit(error.exit_code)


def parse_command(text: str) -> list[float]:
    try:
        command = [float(part) for part in text.split(",")]
    except ValueError:
        command = []
    if len(command) != 3 or not all(map(math.isfinite, command)):
        raise invalid(f"--command cannot be {text!r:.80}. Give m/s forward, m/s to the left and rad/s, as in 0.5,0,0.")
    return command


def show(values: Mapping[str, object], as_json: bool, file: TextIO | None = None) -> None:
    if as_json:
        print(json.dumps(values, indent=2), file=file)
        return
    width = max(map(len, values))
    for name, value in values.items():
        print(f"{name:{width}}  {f'{value:.2f}' if isinstance(value, float) else value}", file=file)
