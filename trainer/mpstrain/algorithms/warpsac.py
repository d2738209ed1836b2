"""WarpSAC (arXiv 2608.24479): FlashSAC that favours recent data, and can shed its stabilisers at scale."""

from dataclasses import replace

from torch import Tensor, nn

from mpstrain.algorithms.adam import Losses
from mpstrain.algorithms.flashsac import FlashSac
from mpstrain.contract.config.algo_params import WarpSacParams
from mpstrain.replay.layout import Batch
from mpstrain.replay.sampler import Sampling


class WarpSac(FlashSac[WarpSacParams]):
    def make_critics(self, inputs: int, members: int = 2) -> nn.Module:
        return super().make_critics(inputs, 1 if self.params.single_critic else members)

    def sampling(self) -> Sampling:
        return replace(super().sampling(), age_decay=self.params.age_decay, age_floor=self.params.age_floor)

    def update(self, batch: Batch, noise: Tensor, with_actor: bool) -> Losses:
        figures = self.update_actor(batch, noise) if with_actor else {}
        return figures | self.update_critics(batch, noise)

    def normalize_actor(self) -> None:
        if self.params.normalize_weights:
            super().normalize_actor()

    def normalize_critics(self) -> None:
        if self.params.normalize_weights:
            super().normalize_critics()
