"""The algorithms share these layers. Twin critics are one ensemble, so each layer is one batched matmul.

FlashSAC's network is an ensemble of residual stacks with batch norm, whose weights can be held at a fixed norm. Inside
it, activations are [members, features, rows], so that one batch norm call serves all members.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Normalizer(nn.Module):
    """Shifts and scales each input by the mean and standard deviation of all the batches that it has observed."""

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
    """Maps [members, rows, inputs] to [members, rows, outputs]. Each member is initialised as nn.Linear would be."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.shape[-1] == 1:
            # This is faster than a matmul with one column, and autocast leaves it in float32, as a scalar Q needs.
            return (x * self.weight.mT).sum(dim=-1, keepdim=True) + self.bias
        if not torch.compiler.is_compiling():
            return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)
        # Autocast would cast a shared input once for each member, and baddbmm would first copy the bias into each row.
        # Added afterwards, the bias joins the next kernel.
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return torch.bmm(x.expand(len(self.weight), -1, -1), self.weight) + self.bias.to(x.dtype)


class EnsembleLayerNorm(nn.Module):
    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, width))
        self.bias = nn.Parameter(torch.zeros(members, 1, width))

    def forward(self, x: Tensor) -> Tensor:
        x = F.layer_norm(x, x.shape[-1:])
        return (x * self.weight.to(x.dtype)).add_(self.bias.to(x.dtype))


def mlp(widths: Sequence[int], outputs: int, *, layer_norm: bool, members: int | None = None) -> nn.Sequential:
    """Builds an MLP with `widths[0]` inputs, from ReLU layers or from LayerNorm and SiLU ones.

    With `members`, it is an ensemble of that many networks.
    """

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


class _Linear(nn.Module):
    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        orthogonal = [nn.init.orthogonal_(torch.empty(outputs, inputs)) for _ in range(members)]
        self.weight = nn.Parameter(torch.stack(orthogonal))

    def forward(self, x: Tensor) -> Tensor:
        return torch.bmm(self.weight, x)


class _BatchNorm(nn.Module):
    mean: Tensor
    variance: Tensor

    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.members = members
        self.weight = nn.Parameter(torch.ones(members * width))
        self.bias = nn.Parameter(torch.zeros(members * width))
        self.register_buffer("mean", torch.zeros(members * width))
        self.register_buffer("variance", torch.ones(members * width))

    def forward(self, x: Tensor, training: bool) -> Tensor:
        flat = x.reshape(1, len(self.weight), -1)
        return F.batch_norm(flat, self.mean, self.variance, self.weight, self.bias, training, 0.01).view_as(x)


class _Block(nn.Module):
    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.widen, self.wide_norm = _Linear(members, width, 4 * width), _BatchNorm(members, 4 * width)
        self.narrow, self.narrow_norm = _Linear(members, 4 * width, width), _BatchNorm(members, width)

    def forward(self, x: Tensor, training: bool) -> Tensor:
        wide = self.wide_norm(self.widen(x), training).relu()
        result: Tensor = x + self.narrow_norm(self.narrow(wide), training).relu()
        return result


class ResidualNet(nn.Module):
    """Maps [rows, inputs] to [members, rows, outputs]. In training mode it normalises by the batch's statistics."""

    def __init__(self, members: int, inputs: int, width: int, blocks: int, outputs: int) -> None:
        super().__init__()
        self.input_norm = _BatchNorm(members, inputs)
        self.embed = _Linear(members, inputs, width)
        self.blocks = nn.ModuleList(_Block(members, width) for _ in range(blocks))
        self.gain = nn.Parameter(torch.ones(members, width, 1))
        self.head = _Linear(members, width, outputs)
        self.head_bias = nn.Parameter(torch.zeros(members, outputs, 1))
        self.training = False

    def forward(self, x: Tensor) -> Tensor:
        x = x.T.expand(len(self.gain), -1, -1).contiguous()
        x = self.embed(self.input_norm(x, self.training))
        for block in self.blocks:
            x = block(x, self.training)
        x = x.float()
        x = x * (x.square().mean(dim=1, keepdim=True) + 1e-6).rsqrt() * self.gain
        result: Tensor = (self.head(x) + self.head_bias).mT
        return result

    def normalize_weights(self) -> None:
        """Scales each unit's incoming weights to length 1, and each norm layer's to sqrt(width)."""
        for layer in self.modules():
            if isinstance(layer, _Linear):
                layer.weight.div_(layer.weight.norm(dim=-1, keepdim=True).clamp_min(1e-8))
            elif isinstance(layer, _BatchNorm):
                weight, bias = layer.weight.view(layer.members, -1), layer.bias.view(layer.members, -1)
                factor = (weight.square() + bias.square()).mean(dim=1, keepdim=True).rsqrt()
                weight.mul_(factor)
                bias.mul_(factor)
        self.gain.mul_(self.gain.square().mean(dim=1, keepdim=True).rsqrt())


class SingleResidualNet(ResidualNet):
    """An ensemble with one member maps [rows, inputs] to [rows, outputs]."""

    def __init__(self, inputs: int, width: int, blocks: int, outputs: int) -> None:
        super().__init__(1, inputs, width, blocks, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]
