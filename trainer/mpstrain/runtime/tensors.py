"""Keeps several named groups of tensors in one flat mapping, as a safetensors file holds them."""

from collections.abc import Mapping

import torch
from torch import Tensor


def host_copy(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def join(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return host_copy({f"{label}/{name}": t for label, tensors in groups.items() for name, t in tensors.items()})


def group(flat: Mapping[str, Tensor], label: str) -> dict[str, Tensor]:
    return {name.removeprefix(f"{label}/"): t for name, t in flat.items() if name.startswith(f"{label}/")}
