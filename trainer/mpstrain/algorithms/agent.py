"""Defines what the trainer needs of an off-policy algorithm: an actor, critics with their targets, and an update."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Generic, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mpstrain.contract.config.algo_params import AlgoParams
from mpstrain.contract.config.settings import Algo
from mpstrain.contract.config.task_recipes import Keys
from mpstrain.env import EnvSpec
from mpstrain.execution.optimizer import Adam, Metrics
from mpstrain.execution.stages import StageRunner
from mpstrain.replay.layout import Batch
from mpstrain.replay.sampler import Sampling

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

    # This model declares the algorithm's keys under `algo.algo_params`.
    PARAMS: ClassVar[type[AlgoParams]]
    # The algorithm adds these keys to the tasks' recipes, which go by their names in contract/config/task_recipes.py.
    RECIPES: ClassVar[Mapping[str, Keys]] = {}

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

    def metrics(self) -> Metrics:
        """Returns the metrics to log besides those that `update` returns."""
        return {}

    def optimizers(self) -> dict[str, Adam]:
        return {name: child for name, child in self.named_children() if isinstance(child, Adam)}

    def update_targets(self) -> None:
        torch._foreach_lerp_(self._target_parameters, self._critic_parameters, self.algo.tau)
