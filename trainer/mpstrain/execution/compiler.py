"""Sets torch.compile up as both processes use it: for whole functions, within the CPU limit, and without warnings."""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from mpstrain.contract.report.errors import InputError
from mpstrain.devices import toolchain

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Each worker is a process with torch in it, and our functions have too few kernels to keep more of them busy.
_MAX_WORKERS = 8


def limit_workers(threads: int) -> None:
    """Keeps Inductor from starting a worker for each of the node's cores. Call it before anything is compiled."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(min(threads, _MAX_WORKERS)))


def preload() -> None:
    """Imports the compiler, which takes seconds. If that fails, the first compilation says so and falls back."""
    with quietly(), contextlib.suppress(Exception):
        importlib.import_module("torch._inductor.compile_fx")


def compile_whole(
    function: Callable[Parameters, Result], options: dict[str, Any] | None = None
) -> Callable[Parameters, Result]:
    """Returns a function that compiles at its first call. If it cannot, it raises before any of `function` has run."""
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def missing_tools() -> InputError | None:
    """Says what this machine lacks to compile anything. Torch's own error names only a command that failed."""
    try:
        if sys.platform == "linux":
            toolchain.check(cuda=torch.cuda.is_initialized())
    except InputError as error:
        return error
    return None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides the compiler's advice, which is not for our users. With TORCH_LOGS set, all of it shows."""
    if "TORCH_LOGS" in os.environ:
        yield
        return
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
