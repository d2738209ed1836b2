"""Implements FastSAC (arXiv 2512.01996): wide LayerNorm networks, and distributional critics with no minimum."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from mpstrain.algorithms.categorical import Atoms, RewardScale, cross_entropy, probabilities
from mpstrain.algorithms.networks import Normalizer, mlp
from mpstrain.algorithms.optimizer import Adam, Metrics
from mpstrain.algorithms.soft import GaussianPolicy, SoftAgent, Temperature
from mpstrain.api.errors import InputError, Reason
from mpstrain.config.schema import Algo, AlgoParams, Layers
from mpstrain.cuda.compiler import stage
from mpstrain.env import EnvSpec
from mpstrain.replay.layout import Batch


class FastSacParams(AlgoParams):
    initial_alpha: float = Field(0.01, gt=0, le=1000, description="The first temperature.")
    actor_every: int = Field(4, ge=1, le=1000, description="Critic updates for each actor update.")
    actor_layers: Layers = Field((512, 256, 128), description="Hidden widths of the actor.")
    critic_layers: Layers = Field((768, 384, 192), description="Hidden widths of each critic.")
    entropy_ratio: float = Field(0.0, description="Target entropy is -this x action size.")
    num_atoms: int = Field(101, ge=2, le=4096, description="Atoms of the value distribution.")
    value_range: float = Field(20.0, gt=0, description="The atoms span -this to this.")
    weight_decay: float = Field(1e-3, ge=0, le=1, description="AdamW's decay.")
    final_rate_share: float = Field(
        1.0, gt=0, le=1, description="The learning rate falls along a cosine to this share of its first value."
    )
    smoothness: float = Field(
        0.0, ge=0, description="The actor's own cost on its squared change of action, if it observes its last one."
    )
    scale_rewards: bool = Field(
        False, description="Scale rewards to a size that the critics can learn. sac does so only if they exceed 30."
    )


class ActionChange(nn.Module):
    """Gives the mean squared distance of actions from the last ones, in the task's own units.

    As a reward this cost is mostly exploration noise, which the critics must learn. Here its gradient is exact.
    """

    middle: Tensor
    reach: Tensor

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        assert spec.last_action
        first, self._scale = spec.last_action
        self._columns = slice(first, first + spec.action_dim)
        low, high = torch.tensor([spec.action_low, spec.action_high], dtype=torch.float32)
        self.register_buffer("middle", (low + high) / 2, persistent=False)
        self.register_buffer("reach", (high - low) / 2, persistent=False)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        change = torch.addcmul(self.middle, self.reach, action) - obs[:, self._columns] / self._scale
        return change.square().sum(dim=-1).mean()


class FastSac(SoftAgent[FastSacParams]):
    PARAMS = FastSacParams

    def __init__(self, spec: EnvSpec, algo: Algo, device: torch.device) -> None:
        super().__init__(spec, algo, device)
        self.atoms = Atoms(self.params.num_atoms, self.params.value_range).to(device)
        self.critic_normalizer = Normalizer(spec.critic_obs_dim or spec.obs_dim).to(device)
        self.change = ActionChange(spec).to(device) if self.params.smoothness and spec.last_action else None
        self._mean_reward = 0.0
        self.reward_scale: RewardScale | None = None
        if self.params.scale_rewards:
            self.reward_scale = RewardScale(algo.num_envs, algo.gamma, self.params.value_range).to(device)

    @staticmethod
    def make_policy(spec: EnvSpec, params: FastSacParams) -> GaussianPolicy:
        body = mlp((spec.obs_dim, *params.actor_layers), 2 * spec.action_dim, layer_norm=True)
        for parameter in body[-1].parameters():
            nn.init.zeros_(parameter)
        return GaussianPolicy(spec, body, log_std=(-5, 0), normalizer=Normalizer(spec.obs_dim))

    def make_critics(self, inputs: int) -> nn.Module:
        return mlp((inputs, *self.params.critic_layers), self.params.num_atoms, layer_norm=True, members=2)

    def make_optimizer(self, parameters: list[Tensor]) -> Adam:
        return Adam(parameters, self.params.learning_rate, (0.9, 0.95), self.params.weight_decay)

    def temperature(self, action_dim: int) -> Temperature:
        return Temperature(self.params.initial_alpha, -self.params.entropy_ratio * action_dim)

    def observe(self, rewards: NDArray[np.float32], goes_on: NDArray[np.bool_]) -> None:
        if self.reward_scale:
            self.reward_scale.observe(rewards, goes_on)
        else:
            self._mean_reward = float(rewards.mean())

    def check(self, metrics: Mapping[str, float]) -> None:
        """Once the critics sit on the last atom, all actions look alike to them."""
        reach, steady = self.params.value_range, self._mean_reward / (1 - self.algo.gamma)
        if abs(metrics.get("q", 0)) > 0.98 * reach and abs(steady) > 1.1 * reach:
            raise InputError(
                Reason.REWARDS_TOO_LARGE,
                f"returns are about {steady:.3g}, and the critics know only those up to {reach:g}, so they learn no "
                "more. Start a new run with a larger algo.algo_params.value_range, or with smaller rewards.",
            )

    def schedule(self, progress: float) -> None:
        final = self.params.final_rate_share
        if final < 1:
            self.scale_learning_rate(final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2)

    def update(self, batch: Batch, noise: Tensor, with_actor: bool) -> Metrics:
        self.track_observations(batch)
        metrics = self.critic_optimizer.minimize(self.critic_loss, batch, noise[1])
        self.tune_temperature(metrics["entropy"])
        if with_actor:
            metrics |= self.actor_optimizer.minimize(self.actor_loss, batch, noise[0])
        self.update_targets()
        return metrics

    @stage
    def track_observations(self, batch: Batch) -> None:
        assert self.policy.normalizer is not None
        self.policy.normalizer.observe(batch.obs)
        self.critic_normalizer.observe(batch.critic_obs)

    @stage
    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Metrics]:
        next_action, log_prob = self.policy.sample(batch.next_obs, noise)
        # Each critic learns from its own target.
        next_value = probabilities(self._logits(self.targets, batch.next_critic_obs, next_action))
        reward = self.reward_scale(batch.reward) if self.reward_scale else batch.reward
        offset = reward - batch.discount * self.log_alpha.exp() * log_prob
        target = self.atoms.project(next_value, offset, batch.discount)
        loss = cross_entropy(self._logits(self.critics, batch.critic_obs, batch.action), target)
        return loss, {"critic": loss, "q": self.atoms.mean(next_value).mean(), "entropy": -log_prob.mean()}

    @stage
    def actor_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Metrics]:
        action, log_prob = self.policy.sample(batch.obs, noise)
        q = self.atoms.mean(probabilities(self._logits(self.critics, batch.critic_obs, action)))
        loss = self.log_alpha.exp() * log_prob.mean() - q.mean()
        if self.change:
            loss = loss + self.params.smoothness * self.change(batch.obs, action)
        return loss, {"actor": loss}

    def _logits(self, critics: nn.Module, obs: Tensor, action: Tensor) -> Tensor:
        logits: Tensor = critics(torch.cat((self.critic_normalizer(obs), action), dim=-1))
        return logits
