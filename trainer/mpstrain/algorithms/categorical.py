"""Represents values as distributions over evenly spaced atoms (C51, arXiv 1707.06887), and scales rewards to fit."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


class Atoms(nn.Module):
    values: Tensor

    def __init__(self, count: int, reach: float) -> None:
        super().__init__()
        self._reach = reach
        self.register_buffer("values", torch.linspace(-reach, reach, count), persistent=False)

    def mean(self, probabilities: Tensor) -> Tensor:
        # This avoids a matmul, which autocast would round to bfloat16.
        return (probabilities * self.values).sum(dim=-1)

    def project(self, probabilities: Tensor, offset: Tensor, discount: Tensor) -> Tensor:
        """Moves each atom to `offset + discount * value`, and splits its mass between the two nearest.

        `probabilities` is [..., rows, atoms]; the others are [rows].
        """
        last = len(self.values) - 1
        moved = torch.addcmul(offset[:, None, None], discount[:, None, None], self.values)
        # A NaN would become an index out of range. It shows in the other losses instead.
        position = ((moved.nan_to_num() + self._reach) * (last / (2 * self._reach))).clamp(0, last)
        # These are [rows, 2, atoms], for the neighbours below and above, so that one scatter serves both.
        neighbours = position.floor().clamp(max=last - 1) + torch.arange(2, device=position.device)[:, None]
        masses = (probabilities.unsqueeze(-2) * (1 - (position - neighbours).abs())).flatten(-2)
        return torch.zeros_like(probabilities).scatter_add_(-1, neighbours.long().flatten(1).expand_as(masses), masses)


def probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(dim=-1, dtype=torch.float32)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Returns the cross-entropy, averaged over critics and rows."""
    return -(target * logits.log_softmax(dim=-1, dtype=torch.float32)).sum(dim=-1).mean()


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
