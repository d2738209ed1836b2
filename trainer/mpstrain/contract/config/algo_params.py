"""The keys under `algo.algo_params`. Each algorithm has its own, so a key without effect is refused."""

from typing import Annotated, Literal

from pydantic import Field

from mpstrain.contract.config.keys import Settings

Algorithm = Literal["sac", "fastsac", "flashsac", "warpsac"]
Width = Annotated[int, Field(ge=1, le=8192)]
Layers = Annotated[tuple[Width, ...], Field(min_length=1, max_length=16)]


class AlgoParams(Settings):
    use_compile: bool | None = Field(
        None, description="Compile, and on CUDA replay graphs. Unset: try that on CUDA, and fall back where it fails."
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Of the update's matrix products. auto: bfloat16 where the hardware has it."
    )
    learning_rate: float = Field(3e-4, gt=0, le=1, description="For the actor, critics and temperature.")
    initial_alpha: float = Field(0.01, gt=0, le=1000, description="The first temperature.")
    actor_every: int = Field(1, ge=1, le=1000, description="Critic updates for each actor update.")
    n_step: int = Field(1, ge=1, le=100, description="Steps of real reward in a target.")


class SacParams(AlgoParams):
    initial_alpha: float = Field(1.0, gt=0, le=1000, description="The first temperature.")
    actor_layers: Layers = Field((256, 256), description="Hidden widths of the actor.")
    critic_layers: Layers = Field((256, 256), description="Hidden widths of each critic.")
    entropy_ratio: float = Field(1.0, description="Target entropy is -this x action size.")


class FastSacParams(AlgoParams):
    actor_every: int = Field(4, ge=1, le=1000, description="Critic updates for each actor update.")
    actor_layers: Layers = Field((512, 256, 128), description="Hidden widths of the actor.")
    critic_layers: Layers = Field((768, 384, 192), description="Hidden widths of each critic.")
    entropy_ratio: float = Field(0.0, description="Target entropy is -this x action size.")
    num_atoms: int = Field(101, ge=2, le=4096, description="Atoms of the value distribution.")
    value_range: float = Field(20.0, gt=0, description="The atoms span -this to this.")
    weight_decay: float = Field(1e-3, ge=0, le=1, description="AdamW's decay.")
    scale_rewards: bool = Field(False, description="Scale rewards so that returns fit the atoms.")


class FlashSacParams(AlgoParams):
    actor_every: int = Field(2, ge=1, le=1000, description="Critic updates for each actor update.")
    actor_width: Width = Field(128, description="Width of the actor's residual stream.")
    critic_width: Width = Field(256, description="Width of each critic's residual stream.")
    blocks: int = Field(2, ge=1, le=16, description="Residual blocks in each network.")
    num_atoms: int = Field(101, ge=2, le=4096, description="Atoms of the value distribution.")
    value_range: float = Field(5.0, gt=0, description="The atoms span -this to this; rewards are scaled to fit.")
    target_sigma: float = Field(0.15, gt=0, description="Target entropy is a Gaussian's with this sigma.")
    max_noise_repeat: int = Field(16, ge=1, le=1000, description="Most steps that a world holds its noise.")


class WarpSacParams(FlashSacParams):
    n_step: int = Field(3, ge=1, le=100, description="Steps of real reward in a target.")
    age_decay: int = Field(2000, ge=1, description="Vector steps over which a row's weight falls.")
    age_floor: float = Field(0.1, gt=0, le=1, description="The least weight of an old row.")
    normalize_weights: bool = Field(True, description="Keep weights at unit norm, as FlashSAC does.")
    single_critic: bool = Field(False, description="One critic instead of two.")


PARAMS: dict[str, type[AlgoParams]] = {
    "sac": SacParams,
    "fastsac": FastSacParams,
    "flashsac": FlashSacParams,
    "warpsac": WarpSacParams,
}
