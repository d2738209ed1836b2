"""Draws the noise with which the collector explores."""

import torch
from torch import Tensor, nn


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
