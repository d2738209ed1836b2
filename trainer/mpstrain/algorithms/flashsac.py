"""FlashSAC (arXiv 2604.04539): residual networks whose weights, features and rewards all have bounded size."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn

from mpstrain.algorithms.adam import Losses
from mpstrain.algorithms.base import Agent
from mpstrain.algorithms.categorical import Atoms, cross_entropy, probabilities
from mpstrain.algorithms.networks import Policy
from mpstrain.algorithms.residual import ResidualNet, SingleResidualNet
from mpstrain.algorithms.reward_scale import RewardScale
from mpstrain.contract.config.algo_params import FlashSacParams
from mpstrain.contract.config.settings import Algo
from mpstrain.env import EnvSpec
from mpstrain.replay.layout import Batch

Params = TypeVar("Params", bound=FlashSacParams)


class FlashSac(Agent[Params]):
    STAGES = (*Agent.STAGES, "normalize_actor", "normalize_critics")

    critics: ResidualNet
    reward_scale: RewardScale

    def __init__(self, spec: EnvSpec, algo: Algo, device: torch.device) -> None:
        super().__init__(spec, algo, device)
        self.target_entropy = spec.action_dim * math.log(self.params.target_sigma * math.sqrt(math.tau * math.e))
        self.atoms = Atoms(self.params.num_atoms, self.params.value_range).to(device)
        self.reward_scale = RewardScale(algo.num_envs, algo.gamma, self.params.value_range).to(device)
        self.normalize_actor()
        self.normalize_critics()
        self.targets.load_state_dict(self.critics.state_dict())
        self.targets.training = True

    @staticmethod
    def make_policy(spec: EnvSpec, params: Params) -> Policy:
        body = SingleResidualNet(spec.obs_dim, params.actor_width, params.blocks, 2 * spec.action_dim)
        return Policy(body, log_std=(-10, 2))

    def make_critics(self, inputs: int, members: int = 2) -> nn.Module:
        params = self.params
        return ResidualNet(members, inputs, params.critic_width, params.blocks, params.num_atoms)

    @staticmethod
    def max_noise_repeat(params: Params) -> int:
        return params.max_noise_repeat

    def schedule(self, done: float) -> None:
        """A cosine from the learning rate to half of it."""
        rate = self.params.learning_rate * (3 + math.cos(math.pi * done)) / 4
        for optimizer in (self.actor_optimizer, self.critic_optimizer, self.alpha_optimizer):
            optimizer.rate.fill_(rate)

    def update(self, batch: Batch, noise: Tensor, with_actor: bool) -> Losses:
        figures = self.update_critics(batch, noise)
        return figures | self.update_actor(batch, noise) if with_actor else figures

    def update_critics(self, batch: Batch, noise: Tensor) -> Losses:
        self.critics.training, self.policy.body.training = True, False
        figures = self.critic_optimizer.minimize(self.critic_loss, batch, noise[1])
        self.normalize_critics()
        self.follow_critics()
        return figures

    def update_actor(self, batch: Batch, noise: Tensor) -> Losses:
        self.critics.training, self.policy.body.training = False, True
        figures = self.actor_optimizer.minimize(self.actor_loss, batch, noise)
        self.policy.body.training = False
        self.normalize_actor()
        self.tune_temperature(figures["entropy"])
        return figures

    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Losses]:
        next_action, log_prob = self.policy.sample(batch.next_obs, noise)
        # (s, a) and (s', a') as one batch, so that both are normalised alike.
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

    def actor_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Losses]:
        rows = len(batch.obs)
        action, log_prob = self.policy.sample(torch.cat((batch.obs, batch.next_obs)), noise.flatten(0, 1))
        logits = self.critics(torch.cat((batch.critic_obs, action[:rows]), dim=-1))
        entropy = -log_prob[:rows].mean()
        q = self.atoms.mean(probabilities(logits)).amin(dim=0)
        loss = -(q.mean() + self.log_alpha.exp() * entropy)
        return loss, {"actor": loss, "entropy": entropy}

    def normalize_actor(self) -> None:
        assert isinstance(self.policy.body, ResidualNet)
        self.policy.body.normalize_weights()

    def normalize_critics(self) -> None:
        self.critics.normalize_weights()
