"""The four variants of Soft Actor-Critic share a tanh-squashed Gaussian policy and a learned temperature."""

import math
from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mpstrain.algorithms.agent import Agent, Params, Policy
from mpstrain.algorithms.networks import Normalizer
from mpstrain.algorithms.optimizer import Adam, Metrics
from mpstrain.config.schema import Algo
from mpstrain.env import EnvSpec


class GaussianPolicy(Policy):
    """`body` gives a mean and a spread for each action. The log of the standard deviation stays within `log_std`."""

    moves: Tensor

    def __init__(
        self, spec: EnvSpec, body: nn.Module, log_std: tuple[float, float], normalizer: Normalizer | None = None
    ) -> None:
        super().__init__()
        # An action that has no range stays at 0, where its noise would only hide the others' effects from the critics.
        moves = [float(low != high) for low, high in zip(spec.action_low, spec.action_high, strict=True)]
        self.register_buffer("moves", torch.tensor(moves), persistent=False)
        self.moving = int(sum(moves))
        self.normalizer = normalizer
        self.body = body
        self._log_std_middle = (log_std[0] + log_std[1]) / 2
        self._log_std_radius = (log_std[1] - log_std[0]) / 2

    def forward(self, obs: Tensor) -> Tensor:
        return self._gaussian(obs)[0].tanh()

    def explore(self, obs: Tensor, noise: Tensor) -> Tensor:
        mean, log_std = self._gaussian(obs)
        return torch.addcmul(mean, log_std.exp(), noise).tanh() * self.moves

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the action for this standard normal `noise`, and its log-probability."""
        mean, log_std = self._gaussian(obs)
        raw = torch.addcmul(mean, log_std.exp(), noise)
        # log(1 - tanh(x)^2) = 2 (log 2 - x - softplus(-2x)), which stays finite where tanh saturates.
        varying = 2 * (raw + F.softplus(-2 * raw)) - torch.addcmul(log_std, noise, noise, value=0.5)
        log_prob = (varying * self.moves).sum(dim=-1) - self.moving * math.log(4 * math.sqrt(2 * math.pi))
        return raw.tanh() * self.moves, log_prob

    def _gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.body(self.normalizer(obs) if self.normalizer else obs).float().chunk(2, dim=-1)
        return mean, self._log_std_middle + self._log_std_radius * spread.tanh()


class Temperature(NamedTuple):
    initial_alpha: float
    target_entropy: float


class SoftAgent(Agent[Params]):
    """A soft agent weighs entropy against return with a temperature, alpha, which it tunes towards a target entropy."""

    policy: GaussianPolicy
    log_alpha: Tensor

    def __init__(self, spec: EnvSpec, algo: Algo, device: torch.device) -> None:
        super().__init__(spec, algo, device)
        initial_alpha, self.target_entropy = self.temperature(self.policy.moving)
        self.register_buffer("log_alpha", torch.full((), math.log(initial_alpha), device=device))
        self.alpha_optimizer = Adam([self.log_alpha], self.params.learning_rate)

    @abstractmethod
    def temperature(self, action_dim: int) -> Temperature: ...

    def metrics(self) -> Metrics:
        return {"alpha": self.log_alpha.exp()}

    def tune_temperature(self, entropy: Tensor) -> None:
        # This is the gradient of alpha * (entropy - target) with respect to log(alpha).
        self.alpha_optimizer.descend([self.log_alpha.exp() * (entropy - self.target_entropy)])
