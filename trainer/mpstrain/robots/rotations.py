"""These functions work on unit quaternions in MuJoCo's order: w, x, y, z. Leading axes broadcast."""

import torch
from torch import Tensor


def cross(a: Tensor, b: Tensor) -> Tensor:
    product: Tensor = torch.linalg.cross(*torch.broadcast_tensors(a, b))
    return product


def rotate(quat: Tensor, vector: Tensor) -> Tensor:
    twice = 2 * cross(quat[..., 1:], vector)
    return vector + quat[..., :1] * twice + cross(quat[..., 1:], twice)


def inverse(quat: Tensor) -> Tensor:
    return torch.cat((quat[..., :1], -quat[..., 1:]), dim=-1)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    aw, av, bw, bv = a[..., :1], a[..., 1:], b[..., :1], b[..., 1:]
    return torch.cat((aw * bw - (av * bv).sum(-1, keepdim=True), aw * bv + bw * av + cross(av, bv)), dim=-1)


def angle_between(a: Tensor, b: Tensor) -> Tensor:
    return 2 * (a * b).sum(-1).abs().clamp(max=1).acos()


def heading(quat: Tensor) -> Tensor:
    """Returns only the rotation's turn about the vertical."""
    w, x, y, z = quat.unbind(-1)
    return about_vertical(torch.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z)))


def about_vertical(angle: Tensor) -> Tensor:
    zero = torch.zeros_like(angle)
    return torch.stack(((angle / 2).cos(), zero, zero, (angle / 2).sin()), dim=-1)


def gravity(quat: Tensor) -> Tensor:
    """Returns the unit vector that points down, in the rotated frame."""
    w, x, y, z = quat.unbind(-1)
    return 2 * torch.stack((w * y - x * z, -(y * z + w * x), x * x + y * y - 0.5), dim=-1)


def two_axes(quat: Tensor) -> Tensor:
    """Returns the rotation matrix's first column and then its second, which are six numbers with no discontinuity."""
    w, x, y, z = quat.unbind(-1)
    first = (0.5 - y * y - z * z, x * y + w * z, x * z - w * y)
    return 2 * torch.stack((*first, x * y - w * z, 0.5 - x * x - z * z, y * z + w * x), dim=-1)
