"""Defines the keys under `algo.algo_params` that all algorithms have. Each algorithm adds more in its own file."""

from typing import Annotated, Literal

from pydantic import Field

from mpstrain.contract.config.keys import Settings

Width = Annotated[int, Field(ge=1, le=8192)]
Layers = Annotated[tuple[Width, ...], Field(min_length=1, max_length=16)]


class AlgoParams(Settings):
    use_compile: bool | None = Field(
        None, description="Compile, and on CUDA replay graphs. Unset: try that on CUDA, and fall back where it fails."
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="The precision of the update's matmuls. auto is bfloat16 where the hardware has it."
    )
    learning_rate: float = Field(3e-4, gt=0, le=1, description="For the actor, critics and temperature.")
    actor_every: int = Field(1, ge=1, le=1000, description="Critic updates for each actor update.")
    n_step: int = Field(1, ge=1, le=100, description="Steps of real reward in a target.")
