"""Compares compiled and graphed work, whose generated kernels are executed, with the same work done eagerly.

A piece of work is a function that starts from the same state at each call, and returns its results by name.
"""

import contextlib

import torch
from simulated_gpu import interpreted

GPU = torch.device("cuda", 0)


@torch.no_grad()
def shake(module):
    """A layer that starts at zero would hide all that comes before it."""
    random = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.add_(0.1 * torch.randn(parameter.shape, generator=random).to(GPU))


def on_host(results):
    return {name: torch.as_tensor(value).cpu().double() for name, value in results.items()}


def differences(found, expected, tolerance):
    """Returns the results that differ by more than this share of their largest value, each with its share."""
    assert found.keys() == expected.keys()
    shares = {
        name: ((found[name] - tensor).abs().max() / tensor.abs().max().clamp(min=1e-3)).item()
        for name, tensor in expected.items()
        if tensor.numel()
    }
    return {name: share for name, share in shares.items() if not share <= tolerance}


@contextlib.contextmanager
def watched(watch):
    # Work waits on its stream until something needs it, so the block's own work is set apart from the rest.
    torch.cuda.synchronize()
    interpreted.watchers.append(watch)
    try:
        yield
        torch.cuda.synchronize()
    finally:
        interpreted.watchers.remove(watch)


def results_and_kernels(work):
    """Returns what the work gives, and the generated kernels that wrote floats for it."""
    kernels = {}

    def note(kernel, written):
        if any(tensor.is_floating_point() for tensor in written):
            kernels[kernel] = None

    with watched(note):
        return work(), list(kernels)


def results_with_a_fault(work, broken):
    """Returns what the work gives if the floats that this kernel writes are wrong by 1%, and by 0.01 more."""

    def spoil(kernel, written):
        for tensor in written:
            if kernel is broken and tensor.is_floating_point():
                tensor.mul_(1.01).add_(0.01)

    with watched(spoil):
        return work()
