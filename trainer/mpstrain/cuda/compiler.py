"""Sets torch.compile up as both processes use it: for whole functions, within the CPU limit, and without warnings.

An agent marks the methods that are compiled as its stages, and those run in the update's precision.
"""

import contextlib
import functools
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch

from mpstrain.api.errors import InputError
from mpstrain.cuda import toolchain

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Each worker is a process with torch in it, and our functions have too few kernels to keep more of them busy.
_MAX_WORKERS = 8

# Up to this many rows, a sum over the batch is too little work to be worth a second kernel.
_FEW_ROWS = 1024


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
            toolchain.check_compiler(cuda=torch.cuda.is_initialized())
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


def compiler_options(device: torch.device, rows: int) -> dict[str, Any] | None:
    """Returns Inductor's options for the stages of an update with this many rows."""
    if device.type != "cuda":
        return None
    return {
        # Independent small kernels become one, such as the weights' casts to bfloat16. Reductions stay apart, since one
        # along the rows and one across them want different blocks.
        "combo_kernels": True,
        "combo_kernels_pointwise_only": True,
        # The backward pass of LayerNorm and SiLU then computes a value again, where it would store it in float32.
        "realize_reads_threshold": 16,
        "realize_acc_reads_threshold": 16,
        "realize_opcount_threshold": 100,
        "split_reductions": rows > _FEW_ROWS,
    }


class StageRunner:
    """Decides how an agent's stages run. The default is plain torch, in float32."""

    def __init__(
        self, *, compiled: bool = False, options: dict[str, Any] | None = None, bfloat16_on: torch.device | None = None
    ) -> None:
        self._compiled, self._options, self._bfloat16_on = compiled, options, bfloat16_on
        self._wrapped: dict[Callable[..., Any], Callable[..., Any]] = {}

    def wrap(self, method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        if method not in self._wrapped:
            wrapped = compile_whole(method, self._options) if self._compiled else method
            if self._bfloat16_on:
                # A cached cast would be left out of a CUDA graph.
                wrapped = torch.autocast(self._bfloat16_on.type, torch.bfloat16, cache_enabled=False)(wrapped)
            self._wrapped[method] = wrapped
        return self._wrapped[method]


class HasStages(Protocol):
    stage_runner: StageRunner


Owner = TypeVar("Owner", bound=HasStages)


def stage(
    method: Callable[Concatenate[Owner, Parameters], Result],
) -> Callable[Concatenate[Owner, Parameters], Result]:
    """Marks a method as a stage, which may use only tensor operations and may not call another stage."""

    @functools.wraps(method)
    def run(owner: Owner, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return owner.stage_runner.wrap(method)(owner, *args, **kwargs)

    return run
