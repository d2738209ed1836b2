"""Finds the fastest way in which some work runs: compiled or eager, and as CUDA graphs or not."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from mpstrain.api.report import HowItRan
from mpstrain.cuda import compiler, graphs

Result = TypeVar("Result")
Functions = Sequence[Callable[[], Result]]

_NOT_THE_CULPRIT = (Path(torch.__file__).parent, Path(__file__).parent)


def accelerate(
    build: Callable[[bool], Functions[Result]],
    undo: Callable[[], None],
    *,
    compiled: bool,
    graphed: bool,
    required: bool,
) -> tuple[Functions[Result], HowItRan]:
    """Returns functions that do what `build`'s do, and how they will run.

    `build(compiled)` makes the functions. They are run for a trial, and `undo` then puts back what they changed.
    Compiling and capturing are tried separately, so that a failure of one leaves the other. If they are `required`, a
    failure is raised instead.
    """
    problems = []

    def succeeds(
        what: str, attempt: Callable[[], object], explain: Callable[[], Exception | None] | None = None
    ) -> bool:
        try:
            attempt()
        except Exception as error:
            cause = explain() if explain else None
            if required:
                if cause:
                    raise cause from None
                raise
            problems.append(str(cause) if cause else f"{what} failed{_place(error)} with {_summary(error)}.")
            return False
        return True

    functions: list[Callable[[], Result]] = []

    def warm_up(compiled: bool) -> None:
        # Compiling, tuning and the libraries' own allocations must all be over before a capture.
        functions[:] = build(compiled)
        for function in functions:
            function()

    def look_for_waits() -> None:
        for function in functions:
            graphs.refuse_waits(function)

    def capture() -> None:
        functions[:] = graphs.record(functions)

    with graphs.side_stream() if graphed else contextlib.nullcontext(), compiler.quietly():
        compiled = compiled and succeeds("Compiling", lambda: warm_up(True), compiler.missing_tools)
        if not compiled:
            warm_up(False)
        graphed = graphed and succeeds("Capturing", look_for_waits)
        # The undo comes before the capture, in case it gives the state new tensors.
        undo()
        graphed = graphed and succeeds("Capturing", capture)
    return functions, HowItRan(compiled=compiled, cuda_graph=graphed, fallback=" ".join(problems) or None)


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}"


def _place(error: Exception) -> str:
    """Names the traceback's innermost line that is neither torch's nor this package's."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if not any(map(file.is_relative_to, _NOT_THE_CULPRIT)):
            return f" at {file.name}:{frame.lineno}"
    return ""
