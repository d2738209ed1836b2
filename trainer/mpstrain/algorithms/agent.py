"""Defines what the trainer needs of an off-policy algorithm, and builds those parts for the one that a run names."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mpstrain.algorithms.optimizer import Adam, Metrics
from mpstrain.config.config import Config, derive_seed
from mpstrain.config.registry import find_algorithm
from mpstrain.config.schema import Algo, AlgoParams
from mpstrain.cuda.compiler import StageRunner
from mpstrain.env import EnvSpec
from mpstrain.replay.layout import Batch
from mpstrain.replay.ring import Sampling

Params = TypeVar("Params", bound=AlgoParams)


class Policy(nn.Module, ABC):
    """Maps raw observations to actions in [-1, 1]. Its `state_dict` is all that the collector and an export get."""

    @abstractmethod
    def forward(self, obs: Tensor) -> Tensor:
        """Returns the action without exploration."""

    @abstractmethod
    def explore(self, obs: Tensor, noise: Tensor) -> Tensor:
        """Returns the action to collect with. `noise` is standard normal, and is the only source of randomness."""


class Agent(nn.Module, ABC, Generic[Params]):
    """An agent is one algorithm. Its `state_dict` holds all that it has learned, the optimisers' moments included.

    An update is replayed as a CUDA graph. So it changes its state in place, never waits for the device, and draws no
    random number: its noise is an argument. Mark the losses with `@stage`, and they are compiled too.
    """

    # This model declares its keys under `algo.algo_params`. `make generate` copies them into the schema of keys.
    PARAMS: ClassVar[type[AlgoParams]]

    def __init__(self, spec: EnvSpec, algo: Algo, device: torch.device) -> None:
        super().__init__()
        self.algo = algo
        self.params = cast(Params, algo.algo_params)
        self.stage_runner = StageRunner()
        # The networks are made on the CPU, so that a seed gives the same initial weights on every device.
        self.policy = self.make_policy(spec, self.params).to(device)
        self.critics = self.make_critics((spec.critic_obs_dim or spec.obs_dim) + spec.action_dim).to(device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.actor_optimizer = self.make_optimizer(list(self.policy.parameters()))
        self.critic_optimizer = self.make_optimizer(list(self.critics.parameters()))
        self._target_parameters: list[Tensor] = list(self.targets.parameters())
        self._critic_parameters: list[Tensor] = list(self.critics.parameters())

    @staticmethod
    @abstractmethod
    def make_policy(spec: EnvSpec, params: Params) -> Policy: ...

    @abstractmethod
    def make_critics(self, inputs: int) -> nn.Module:
        """Makes the critics, whose input is the critic's observation concatenated with the action."""

    @abstractmethod
    def update(self, batch: Batch, noise: Tensor, with_actor: bool) -> Metrics:
        """Does one update, and returns the metrics to log.

        `noise` is standard normal, of shape [2, rows, action size]: for the actions at `obs`, and at `next_obs`.
        """

    def make_optimizer(self, parameters: list[Tensor]) -> Adam:
        return Adam(parameters, self.params.learning_rate)

    @staticmethod
    def max_noise_repeat(params: Params) -> int:
        """Returns the largest number of steps for which an environment keeps one draw of exploration noise."""
        return 1

    def sampling(self) -> Sampling:
        return Sampling(self.algo.gamma, self.params.n_step)

    def schedule(self, progress: float) -> None:
        """The updater calls this before each iteration's updates, with the fraction of the run that is done."""

    def scale_learning_rate(self, share: float) -> None:
        """Gives every optimiser this share of the run's learning rate."""
        for optimizer in self.optimizers().values():
            optimizer.rate.fill_(self.params.learning_rate * share)

    def observe(self, rewards: NDArray[np.float32], goes_on: NDArray[np.bool_]) -> None:
        """The learner calls this on the host with each new chunk. Both arrays are [steps, environments]."""

    def check(self, metrics: Mapping[str, float]) -> None:
        """The learner calls this with the metrics that it logs. It raises InputError if the run cannot learn."""

    def metrics(self) -> Metrics:
        """Returns the metrics to log besides those that `update` returns."""
        return {}

    def optimizers(self) -> dict[str, Adam]:
        return {name: child for name, child in self.named_children() if isinstance(child, Adam)}

    def update_targets(self) -> None:
        torch._foreach_lerp_(self._target_parameters, self._critic_parameters, self.algo.tau)


class Noise(nn.Module):
    """Draws standard normal noise. Each environment holds a draw for k <= `max_repeat` steps, with P(k) ~ 1 / k^2."""

    held: Tensor
    steps_left: Tensor
    odds_up_to: Tensor

    def __init__(self, num_envs: int, action_dim: int, max_repeat: int) -> None:
        super().__init__()
        odds = torch.arange(1, max_repeat + 1) ** -2.0
        self.register_buffer("odds_up_to", odds.cumsum(0) / odds.sum(), persistent=False)
        self.register_buffer("held", torch.zeros(num_envs, action_dim))
        self.register_buffer("steps_left", torch.zeros(num_envs, 1, dtype=torch.int64))

    def forward(self, random: torch.Generator | None) -> Tensor:
        fresh = torch.empty_like(self.held).normal_(generator=random)
        if len(self.odds_up_to) == 1:
            return fresh
        luck = torch.rand(self.steps_left.shape, generator=random, device=fresh.device)
        due = self.steps_left == 0
        self.steps_left.copy_(torch.where(due, torch.bucketize(luck, self.odds_up_to[:-1]), self.steps_left - 1))
        return self.held.copy_(torch.where(due, fresh, self.held))


def make_agent(config: Config, spec: EnvSpec, device: torch.device) -> Agent[Any]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(config.algo.seed, "networks"))
        return _agent_class(config.algorithm)(spec, config.algo, device)


def make_policy(config: Config, spec: EnvSpec) -> Policy:
    """Makes an actor that only acts, for weights to be loaded into."""
    return _agent_class(config.algorithm).make_policy(spec, config.algo.algo_params).requires_grad_(False)


def make_noise(config: Config, spec: EnvSpec, device: torch.device) -> Noise:
    repeat = _agent_class(config.algorithm).max_noise_repeat(config.algo.algo_params)
    return Noise(config.algo.num_envs, spec.action_dim, repeat).to(device)


def _agent_class(algorithm: str) -> type[Agent[Any]]:
    found: type[Agent[Any]] = find_algorithm(algorithm).agent_class()
    return found
