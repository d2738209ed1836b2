"""Implements Soft Actor-Critic (arXiv 1801.01290), with a learned temperature."""

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from mpstrain.algorithms.networks import mlp
from mpstrain.algorithms.optimizer import Metrics
from mpstrain.algorithms.soft import GaussianPolicy, SoftAgent, Temperature
from mpstrain.config.schema import Algo, AlgoParams, Layers
from mpstrain.cuda.compiler import stage
from mpstrain.env import EnvSpec
from mpstrain.replay.layout import Batch

# Adam moves each weight by about the learning rate, so the critics would take too long to reach larger values.
_LARGE_REWARD = 30


class SacParams(AlgoParams):
    initial_alpha: float = Field(1.0, gt=0, le=1000, description="The first temperature.")
    actor_layers: Layers = Field((256, 256), description="Hidden widths of the actor.")
    critic_layers: Layers = Field((256, 256), description="Hidden widths of each critic.")
    entropy_ratio: float = Field(1.0, description="Target entropy is -this x action size.")
    scale_rewards: bool = Field(
        False, description="Scale rewards to a size that the critics can learn. sac does so only if they exceed 30."
    )


class RewardLimit(nn.Module):
    """Leaves rewards of a usual size exactly as they are."""

    divisor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("divisor", torch.ones(()), persistent=False)
        # Reading the buffer would wait for the device.
        self._divisor = 1.0

    def observe(self, rewards: NDArray[np.float32]) -> None:
        if (size := float(np.abs(rewards).mean())) > _LARGE_REWARD * self._divisor:
            self.set_extra_state(torch.tensor(size))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._divisor)

    def set_extra_state(self, state: Tensor) -> None:
        self._divisor = float(state)
        self.divisor.fill_(self._divisor)


class Sac(SoftAgent[SacParams]):
    PARAMS = SacParams

    def __init__(self, spec: EnvSpec, algo: Algo, device: torch.device) -> None:
        super().__init__(spec, algo, device)
        self.reward_limit = RewardLimit().to(device)

    @staticmethod
    def make_policy(spec: EnvSpec, params: SacParams) -> GaussianPolicy:
        body = mlp((spec.obs_dim, *params.actor_layers), 2 * spec.action_dim, layer_norm=False)
        return GaussianPolicy(spec, body, log_std=(-5, 2))

    def make_critics(self, inputs: int) -> nn.Module:
        return mlp((inputs, *self.params.critic_layers), 1, layer_norm=False, members=2)

    def temperature(self, action_dim: int) -> Temperature:
        return Temperature(self.params.initial_alpha, -self.params.entropy_ratio * action_dim)

    def observe(self, rewards: NDArray[np.float32], goes_on: NDArray[np.bool_]) -> None:
        if self.params.scale_rewards:
            self.reward_limit.observe(rewards)

    def update(self, batch: Batch, noise: Tensor, with_actor: bool) -> Metrics:
        metrics = self.critic_optimizer.minimize(self.critic_loss, batch, noise[1])
        if with_actor:
            metrics |= self.actor_optimizer.minimize(self.actor_loss, batch, noise[0])
            self.tune_temperature(metrics["entropy"])
        self.update_targets()
        return metrics

    @stage
    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Metrics]:
        next_action, log_prob = self.policy.sample(batch.next_obs, noise)
        next_q = _q(self.targets, batch.next_critic_obs, next_action).amin(dim=0)
        reward = batch.reward / self.reward_limit.divisor
        target = torch.addcmul(reward, batch.discount, next_q - self.log_alpha.exp() * log_prob)
        loss = (_q(self.critics, batch.critic_obs, batch.action) - target).square().mean()
        return loss, {"critic": loss, "q": next_q.mean()}

    @stage
    def actor_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Metrics]:
        action, log_prob = self.policy.sample(batch.obs, noise)
        entropy = -log_prob.mean()
        q = _q(self.critics, batch.critic_obs, action).min(dim=0).values
        loss = -(q.mean() + self.log_alpha.exp() * entropy)
        return loss, {"actor": loss, "entropy": entropy}


def _q(critics: nn.Module, obs: Tensor, action: Tensor) -> Tensor:
    values: Tensor = critics(torch.cat((obs, action), dim=-1))
    return values.squeeze(-1).float()
