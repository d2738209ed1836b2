"""Marks the methods of an agent that are compiled, each as a whole, and that run in the update's precision."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch

from mpstrain.execution.compiler import compile_whole

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Up to this many rows, a sum over the batch is too little work to be worth a second kernel.
_FEW_ROWS = 1024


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
