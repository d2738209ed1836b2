"""Soft Actor-Critic (arXiv 1801.01290), with a learned temperature."""

import torch
from torch import Tensor, nn

from mpstrain.algorithms.adam import Losses
from mpstrain.algorithms.base import Agent
from mpstrain.algorithms.networks import Policy, mlp
from mpstrain.contract.config.algo_params import SacParams
from mpstrain.contract.config.settings import Algo
from mpstrain.env import EnvSpec
from mpstrain.replay.layout import Batch


class Sac(Agent[SacParams]):
    def __init__(self, spec: EnvSpec, algo: Algo, device: torch.device) -> None:
        super().__init__(spec, algo, device)
        self.target_entropy = -self.params.entropy_ratio * spec.action_dim

    @staticmethod
    def make_policy(spec: EnvSpec, params: SacParams) -> Policy:
        body = mlp((spec.obs_dim, *params.actor_layers), 2 * spec.action_dim, layer_norm=False)
        return Policy(body, log_std=(-5, 2))

    def make_critics(self, inputs: int) -> nn.Module:
        return mlp((inputs, *self.params.critic_layers), 1, layer_norm=False, members=2)

    def update(self, batch: Batch, noise: Tensor, with_actor: bool) -> Losses:
        figures = self.critic_optimizer.minimize(self.critic_loss, batch, noise[1])
        if with_actor:
            figures |= self.actor_optimizer.minimize(self.actor_loss, batch, noise[0])
            self.tune_temperature(figures["entropy"])
        self.follow_critics()
        return figures

    def critic_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Losses]:
        next_action, log_prob = self.policy.sample(batch.next_obs, noise)
        next_q = _q(self.targets, batch.next_critic_obs, next_action).amin(dim=0)
        target = torch.addcmul(batch.reward, batch.discount, next_q - self.log_alpha.exp() * log_prob)
        loss = (_q(self.critics, batch.critic_obs, batch.action) - target).square().mean()
        return loss, {"critic": loss, "q": next_q.mean()}

    def actor_loss(self, batch: Batch, noise: Tensor) -> tuple[Tensor, Losses]:
        action, log_prob = self.policy.sample(batch.obs, noise)
        entropy = -log_prob.mean()
        q = _q(self.critics, batch.critic_obs, action).min(dim=0).values
        loss = -(q.mean() + self.log_alpha.exp() * entropy)
        return loss, {"actor": loss, "entropy": entropy}


def _q(critics: nn.Module, obs: Tensor, action: Tensor) -> Tensor:
    values: Tensor = critics(torch.cat((obs, action), dim=-1))
    return values.squeeze(-1).float()
