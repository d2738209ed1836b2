"""The keys under `algo.algo_params`. Each algorithm has its own, so a key without effect is refused."""

from typing import Literal

from pydantic import Field

from mpstrain.contract.keys import Settings

Algorithm = Literal["sac", "fastsac", "flashsac", "warpsac"]


class AlgoParams(Settings):
    use_compile: bool | None = Field(
        None, description="Compile the update. Unset: try it on CUDA, and run eagerly if that fails."
    )


PARAMS: dict[str, type[AlgoParams]] = {
    "sac": AlgoParams,
    "fastsac": AlgoParams,
    "flashsac": AlgoParams,
    "warpsac": AlgoParams,
}
