"""Keeps returns within a distributional critic's atoms, whatever the size of a task's rewards."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


class RewardScale(nn.Module):
    """Divides rewards by max(the running discounted return's standard deviation, its largest magnitude / `reach`)."""

    divisor: Tensor

    def __init__(self, num_envs: int, gamma: float, reach: float) -> None:
        super().__init__()
        self._gamma, self._reach = gamma, reach
        self.register_buffer("divisor", torch.ones(()))
        # This stays on the host, where chunks arrive. It holds the count, sum, sum of squares and largest magnitude of
        # the returns, and then each environment's running return.
        self._state = np.zeros(4 + num_envs)

    def forward(self, reward: Tensor) -> Tensor:
        return reward / self.divisor

    def observe(self, rewards: NDArray[np.float32], goes_on: NDArray[np.bool_]) -> None:
        totals, returns = self._state[:4], self._state[4:]
        for reward, going in zip(rewards, goes_on, strict=True):
            returns += reward
            totals[:3] += len(returns), returns.sum(), np.square(returns).sum()
            totals[3] = max(totals[3], np.abs(returns).max())
            returns *= self._gamma * going
        count, total, squares, largest = totals.tolist()
        deviation = math.sqrt(max(0, squares / count - (total / count) ** 2))
        self.divisor.fill_(max(deviation, largest / self._reach, 1e-4))

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(self._state)

    def set_extra_state(self, state: Tensor) -> None:
        # Weights may come from a run with another number of environments.
        known = len(state) if len(state) == len(self._state) else 4
        self._state[:known] = state[:known].numpy()
