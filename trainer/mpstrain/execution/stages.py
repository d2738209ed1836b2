"""Marks the methods of an agent that are compiled, each as a whole, and that run in the update's precision."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch

from mpstrain.execution.compiler import compile_whole

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class StageRunner:
    """Decides how an agent's stages run. The default is plain torch, in float32."""

    def __init__(self, *, compiled: bool = False, bfloat16_on: torch.device | None = None) -> None:
        self._compiled, self._bfloat16_on = compiled, bfloat16_on
        self._wrapped: dict[Callable[..., Any], Callable[..., Any]] = {}

    def wrap(self, method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        if method not in self._wrapped:
            wrapped = compile_whole(method) if self._compiled else method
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
