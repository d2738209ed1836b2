"""Implements WarpSAC (arXiv 2608.24479): a FlashSAC that favours recent data, and can shed its stabilisers at scale."""

from dataclasses import replace

from pydantic import Field
from torch import Tensor, nn

from mpstrain.algorithms.flashsac import FlashSac, FlashSacParams
from mpstrain.algorithms.optimizer import Metrics
from mpstrain.replay.layout import Batch
from mpstrain.replay.ring import Sampling


class WarpSacParams(FlashSacParams):
    n_step: int = Field(3, ge=1, le=100, description="Steps of real reward in a target.")
    age_decay: int = Field(2000, ge=1, description="Vector steps over which a row's weight falls.")
    age_floor: float = Field(0.1, gt=0, le=1, description="The least weight of an old row.")
    normalize_weights: bool = Field(True, description="Keep weights at unit norm, as FlashSAC does.")
    single_critic: bool = Field(False, description="One critic instead of two.")


class WarpSac(FlashSac[WarpSacParams]):
    PARAMS = WarpSacParams

    def make_critics(self, inputs: int, members: int = 2) -> nn.Module:
        return super().make_critics(inputs, 1 if self.params.single_critic else members)

    def sampling(self) -> Sampling:
        return replace(super().sampling(), age_decay=self.params.age_decay, age_floor=self.params.age_floor)

    def update(self, batch: Batch, noise: Tensor, with_actor: bool) -> Metrics:
        metrics = self.update_actor(batch, noise) if with_actor else {}
        return metrics | self.update_critics(batch, noise)

    def normalize_actor(self) -> None:
        if self.params.normalize_weights:
            super().normalize_actor()

    def normalize_critics(self) -> None:
        if self.params.normalize_weights:
            super().normalize_critics()
