"""Represents values as distributions over evenly spaced atoms (C51, arXiv 1707.06887)."""

import torch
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
