"""The layers that the algorithms share. Twin critics are one ensemble, so each layer is one batched product."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Normalizer(nn.Module):
    """Shifts and scales each input by the mean and deviation of all that it was shown."""

    mean: Tensor
    variance: Tensor
    batches: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / (self.variance.sqrt() + 1e-2)

    def observe(self, x: Tensor) -> None:
        share = 1 / self.batches.add_(1)
        mean = x.mean(dim=0)
        shift = mean - self.mean
        self.variance.lerp_((x - mean).square().mean(dim=0) + (1 - share) * shift.square(), share)
        self.mean.lerp_(mean, share)


class EnsembleLinear(nn.Module):
    """[members, rows, inputs] to [members, rows, outputs]; each member starts as nn.Linear would."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.shape[-1] == 1:
            # Faster than a product with one column. And autocast leaves it in float32, as a scalar Q needs.
            return (x * self.weight.mT).sum(dim=-1, keepdim=True) + self.bias
        return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)


class EnsembleLayerNorm(nn.Module):
    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, width))
        self.bias = nn.Parameter(torch.zeros(members, 1, width))

    def forward(self, x: Tensor) -> Tensor:
        x = F.layer_norm(x, x.shape[-1:])
        return (x * self.weight.to(x.dtype)).add_(self.bias.to(x.dtype))


def mlp(widths: Sequence[int], outputs: int, *, layer_norm: bool, members: int | None = None) -> nn.Sequential:
    """ReLU layers, or LayerNorm and SiLU ones, from `widths[0]` inputs. With `members`, an ensemble."""

    def linear(inputs: int, width: int) -> nn.Module:
        return EnsembleLinear(members, inputs, width) if members else nn.Linear(inputs, width)

    layers: list[nn.Module] = []
    for inputs, width in itertools.pairwise(widths):
        layers.append(linear(inputs, width))
        if layer_norm:
            layers += [EnsembleLayerNorm(members, width) if members else nn.LayerNorm(width), nn.SiLU()]
        else:
            layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers, linear(widths[-1], outputs))


class Policy(nn.Module):
    """A tanh-squashed Gaussian over actions in [-1, 1], from raw observations."""

    def __init__(self, body: nn.Module, log_std: tuple[float, float], normalizer: Normalizer | None = None):
        super().__init__()
        self.normalizer = normalizer
        self.body = body
        self._log_std_middle = (log_std[0] + log_std[1]) / 2
        self._log_std_reach = (log_std[1] - log_std[0]) / 2

    def forward(self, obs: Tensor) -> Tensor:
        """The action without noise."""
        return self._gaussian(obs)[0].tanh()

    def explore(self, obs: Tensor, noise: Tensor) -> Tensor:
        mean, log_std = self._gaussian(obs)
        return torch.addcmul(mean, log_std.exp(), noise).tanh()

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The action for this standard normal `noise`, and its log-probability."""
        mean, log_std = self._gaussian(obs)
        raw = torch.addcmul(mean, log_std.exp(), noise)
        # log(1 - tanh(x)^2) = 2 (log 2 - x - softplus(-2x)), which stays finite where tanh saturates.
        varying = 2 * (raw + F.softplus(-2 * raw)) - torch.addcmul(log_std, noise, noise, value=0.5)
        return raw.tanh(), varying.sum(dim=-1) - noise.shape[-1] * math.log(4 * math.sqrt(2 * math.pi))

    def _gaussian(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.body(self.normalizer(obs) if self.normalizer else obs).float().chunk(2, dim=-1)
        return mean, self._log_std_middle + self._log_std_reach * spread.tanh()
