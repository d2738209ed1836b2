"""What the runtime needs of an algorithm, and the parts that all four have in common."""

import copy
import math
from abc import ABC, abstractmethod
from typing import ClassVar, Generic, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mpstrain.algorithms.adam import Adam, Losses
from mpstrain.algorithms.networks import Policy
from mpstrain.algorithms.reward_scale import RewardScale
from mpstrain.contract.config.algo_params import AlgoParams
from mpstrain.contract.config.settings import Algo
from mpstrain.env import EnvSpec
from mpstrain.replay.layout import Batch
from mpstrain.replay.sampler import Sampling

Params = TypeVar("Params", bound=AlgoParams)


class Agent(nn.Module, ABC, Generic[Params]):
    """An actor, critics with their targets, and a temperature. `state_dict` holds all that it has learned.

    An update draws no random number and never waits for the device: its noise is an argument.
    """

    # The methods that run under autocast, and that are each compiled to one graph.
    STAGES: ClassVar[tuple[str, ...]] = ("critic_loss", "actor_loss")

    log_alpha: Tensor
    target_entropy: float

    def __init__(self, spec: EnvSpec, algo: Algo, device: torch.device) -> None:
        super().__init__()
        self.params = cast(Params, algo.algo_params)
        self.algo = algo
        # Made on the CPU, so that a seed gives the same first weights on every device.
        self.policy = self.make_policy(spec, self.params).to(device)
        self.critics = self.make_critics((spec.critic_obs_dim or spec.obs_dim) + spec.action_dim).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.register_buffer("log_alpha", torch.full((), math.log(self.params.initial_alpha), device=device))
        self.reward_scale: RewardScale | None = None
        self.actor_optimizer = self.make_optimizer(list(self.policy.parameters()))
        self.critic_optimizer = self.make_optimizer(list(self.critics.parameters()))
        self.alpha_optimizer = Adam([self.log_alpha], self.params.learning_rate)
        self._followers = list(self.targets.parameters()), list(self.critics.parameters())

    @staticmethod
    @abstractmethod
    def make_policy(spec: EnvSpec, params: Params) -> Policy: ...

    @abstractmethod
    def make_critics(self, inputs: int) -> nn.Module: ...

    def make_optimizer(self, parameters: list[Tensor]) -> Adam:
        return Adam(parameters, self.params.learning_rate)

    @abstractmethod
    def update(self, batch: Batch, noise: Tensor, with_actor: bool) -> Losses:
        """`noise` is standard normal, [2, rows, action size]: for the actions at `obs` and at `next_obs`."""

    @staticmethod
    def max_noise_repeat(params: Params) -> int:
        return 1

    def sampling(self) -> Sampling:
        return Sampling(self.algo.gamma, self.params.n_step)

    def schedule(self, done: float) -> None:
        """Called before each iteration with the share of the run that is done."""

    def observe(self, rewards: NDArray[np.float32], goes_on: NDArray[np.bool_]) -> None:
        """Called with each new chunk, [steps, worlds]."""
        if self.reward_scale:
            self.reward_scale.observe(rewards, goes_on)

    def tune_temperature(self, entropy: Tensor) -> None:
        # The gradient of alpha * (entropy - target) by log(alpha).
        self.alpha_optimizer.descend([self.log_alpha.exp() * (entropy - self.target_entropy)])

    def follow_critics(self) -> None:
        torch._foreach_lerp_(*self._followers, self.algo.tau)  # type: ignore[arg-type]
