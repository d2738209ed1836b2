"""Implements FlashSAC (arXiv 2604.04539): residual networks whose weights, features and rewards are all bounded."""

import math
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from mpstrain.algorithms.categorical import Atoms, RewardScale, cross_entropy, probabilities
from mpstrain.algorithms.networks import ResidualNet, SingleResidualNet
from mpstrain.algorithms.optimizer import Metrics
from mpstrain.algorithms.soft import GaussianPolicy, SoftAgent, Temperature
from mpstrain.config.schema import Algo, AlgoParams, Width
from mpstrain.cuda.compiler import stage
from mpstrain.env import EnvSpec
from mpstrain.replay.layout import Batch


class FlashSacParams(AlgoParams):
    initial_alpha: float = Field(0.01, gt=0, le=1000, description="The first temperature.")
    actor_every: int = Field(2, ge=1, le=1000, description="Critic updates for each actor update.")
    actor_width: Width = Field(128, description="Width of the actor's residual stream.")
    critic_width: Width = Field(256, description="Width of each critic's residual stream.")
    blocks: int = Field(2, ge=1, le=16, description="Residual blocks in each network.")
    num_atoms: int = Field(101, ge=2, le=4096, description="Atoms of the value distribution.")
    value_range: float = Field(5.0, gt=0, description="The atoms span -this to this; rewards are scaled to fit.")
    target_sigma: float = Field(0.15, gt=0, description="Target entropy is a Gaussian's with this sigma.")
    max_noise_repeat: int = Field(16, ge=1, le=1000, description="Most steps that an environment holds its noise.")


Params = TypeVar("Params", bound=FlashSacParams)


class FlashSac(SoftAgent[Params]):
    PARAMS = FlashSacParams

    critics: ResidualNet

    def __init__(self, spec: EnvSpec, algo: Algo, device: torch.device) -> None:
        super().__init__(spec, algo, device)
        self.atoms = Atoms(self.params.num_atoms, self.params.value_range).to(device)
        self.reward_scale = RewardScale(algo.num_envs, algo.gamma, self.params.value_range).to(device)
        self.normalize_actor()
        self.normalize_critics()
        self.targets.load_state_dict(self.critics.state_dict())
        self.targets.training = True

    @staticmethod
    def make_policy(spec: EnvSpec, params: Params) -> GaussianPolicy:
        body = SingleResidualNet(spec.obs_dim, params.actor_width, params.blocks, 2 * spec.action_dim)
        return GaussianPolicy(spec, body, log_std=(-10, 2))

    def make_critics(self, inputs: int, members: int = 2) -> nn.Module:
        params = self.params
        return ResidualNet(members, inputs, params.critic_width, params.blocks, params.num_atoms)

    @staticmethod
    def max_noise_repeat(params: Params) -> int:
        return params.max_noise_repeat

    def temperature(self, action_dim: int) -> Temperature:
        gaussian_entropy = math.log(self.params.target_sigma * math.sqrt(math.tau * math.e))
        return Temperature(self.params.initial_alpha, action_dim * gaussian_entropy)

    def observe(self, rewards: NDArray[np.float32], goes_on: NDArray[np.bool_]) -> None:
        self.reward_scale.observe(rewards, goes_on)

    def schedule(self, progress: float) -> None:
        """The learning rate falls along a cosine, to half of its first value."""
        self.scale_learning_rate((3 + math.cos(math.pi * progress)) / 4)

    def update(self, batch: Batch, noise: Tensor, with_actor: bool) -> Metrics:
        metrics = self.update_critics(batch, noise)
        return metrics | self.update_actor(batch, noise) if with_actor else metrics

    def update_critics(self, batch: Batch, noise: Tensor) -> Metrics:
        self.critics.training, self.policy.body.training = True, False
        metrics = self.critic_optimizer.minimize(self.critic_loss, batch, noise[1])
        self.normalize_critics()
        self.update_targets()
        return metrics

    def update_actor(self, batch: Batch, noise: Tensor) -> Metrics:
        self.critics.training, self.policy.body.training = False, True
        metrics = self.actor_optimizer.minimize(self.actor_loss, batch, noise)
        self.policy.body.training = False
        self.normalize_actor()
        self.tune_temperature(metrics["entropy"])
        return metrics

    @stage
    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Metrics]:
        next_action, log_prob = self.policy.sample(batch.next_obs, noise)
        # (s, a) and (s', a') go through as one batch, so that both are normalised alike.
        both = torch.cat(
            (
                torch.cat((batch.critic_obs, batch.action), dim=-1),
                torch.cat((batch.next_critic_obs, next_action), dim=-1),
            )
        )
        rows = len(next_action)
        next_values = probabilities(self.targets(both)[:, rows:])
        next_q = self.atoms.mean(next_values)
        lower = torch.where((next_q[0] <= next_q[-1])[:, None], next_values[0], next_values[-1])
        offset = self.reward_scale(batch.reward) - batch.discount * self.log_alpha.exp() * log_prob
        loss = cross_entropy(self.critics(both)[:, :rows], self.atoms.project(lower, offset, batch.discount))
        return loss, {"critic": loss, "q": next_q.mean()}

    @stage
    def actor_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Metrics]:
        rows = len(batch.obs)
        action, log_prob = self.policy.sample(torch.cat((batch.obs, batch.next_obs)), noise.flatten(0, 1))
        logits = self.critics(torch.cat((batch.critic_obs, action[:rows]), dim=-1))
        entropy = -log_prob[:rows].mean()
        q = self.atoms.mean(probabilities(logits)).amin(dim=0)
        loss = -(q.mean() + self.log_alpha.exp() * entropy)
        return loss, {"actor": loss, "entropy": entropy}

    @stage
    def normalize_actor(self) -> None:
        assert isinstance(self.policy.body, ResidualNet)
        self.policy.body.normalize_weights()

    @stage
    def normalize_critics(self) -> None:
        self.critics.normalize_weights()
