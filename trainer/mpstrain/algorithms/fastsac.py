"""FastSAC (arXiv 2512.01996): wide LayerNorm networks, and distributional critics with no minimum."""

import torch
from torch import Tensor, nn

from mpstrain.algorithms.adam import Adam, Losses
from mpstrain.algorithms.base import Agent
from mpstrain.algorithms.categorical import Atoms, cross_entropy, probabilities
from mpstrain.algorithms.networks import Normalizer, Policy, mlp
from mpstrain.algorithms.reward_scale import RewardScale
from mpstrain.contract.config.algo_params import FastSacParams
from mpstrain.contract.config.settings import Algo
from mpstrain.env import EnvSpec
from mpstrain.replay.layout import Batch


class FastSac(Agent[FastSacParams]):
    STAGES = (*Agent.STAGES, "track_observations")

    def __init__(self, spec: EnvSpec, algo: Algo, device: torch.device) -> None:
        super().__init__(spec, algo, device)
        self.target_entropy = -self.params.entropy_ratio * spec.action_dim
        self.atoms = Atoms(self.params.num_atoms, self.params.value_range).to(device)
        self.critic_normalizer = Normalizer(spec.critic_obs_dim or spec.obs_dim).to(device)
        if self.params.scale_rewards:
            self.reward_scale = RewardScale(algo.num_envs, algo.gamma, self.params.value_range).to(device)

    @staticmethod
    def make_policy(spec: EnvSpec, params: FastSacParams) -> Policy:
        body = mlp((spec.obs_dim, *params.actor_layers), 2 * spec.action_dim, layer_norm=True)
        for parameter in body[-1].parameters():
            nn.init.zeros_(parameter)
        return Policy(body, log_std=(-5, 0), normalizer=Normalizer(spec.obs_dim))

    def make_critics(self, inputs: int) -> nn.Module:
        return mlp((inputs, *self.params.critic_layers), self.params.num_atoms, layer_norm=True, members=2)

    def make_optimizer(self, parameters: list[Tensor]) -> Adam:
        return Adam(parameters, self.params.learning_rate, (0.9, 0.95), self.params.weight_decay)

    def update(self, batch: Batch, noise: Tensor, with_actor: bool) -> Losses:
        self.track_observations(batch)
        figures = self.critic_optimizer.minimize(self.critic_loss, batch, noise[1])
        self.tune_temperature(figures["entropy"])
        if with_actor:
            figures |= self.actor_optimizer.minimize(self.actor_loss, batch, noise[0])
        self.follow_critics()
        return figures

    def track_observations(self, batch: Batch) -> None:
        assert self.policy.normalizer is not None
        self.policy.normalizer.observe(batch.obs)
        self.critic_normalizer.observe(batch.critic_obs)

    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Losses]:
        next_action, log_prob = self.policy.sample(batch.next_obs, noise)
        # Each critic learns from its own target.
        next_value = probabilities(self._logits(self.targets, batch.next_critic_obs, next_action))
        reward = self.reward_scale(batch.reward) if self.reward_scale else batch.reward
        offset = reward - batch.discount * self.log_alpha.exp() * log_prob
        target = self.atoms.project(next_value, offset, batch.discount)
        loss = cross_entropy(self._logits(self.critics, batch.critic_obs, batch.action), target)
        return loss, {"critic": loss, "q": self.atoms.mean(next_value).mean(), "entropy": -log_prob.mean()}

    def actor_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Losses]:
        action, log_prob = self.policy.sample(batch.obs, noise)
        q = self.atoms.mean(probabilities(self._logits(self.critics, batch.critic_obs, action)))
        loss = self.log_alpha.exp() * log_prob.mean() - q.mean()
        return loss, {"actor": loss}

    def _logits(self, critics: nn.Module, obs: Tensor, action: Tensor) -> Tensor:
        logits: Tensor = critics(torch.cat((self.critic_normalizer(obs), action), dim=-1))
        return logits
