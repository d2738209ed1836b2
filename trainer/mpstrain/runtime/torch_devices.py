"""These are the first things that a process asks of torch: which devices it has, and whether one works."""

import torch

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.host.allocator import keep_freed_memory


def available() -> set[str]:
    kinds = {"rocm" if torch.version.hip else "cuda"} if torch.cuda.is_available() else set()
    return kinds | ({"mps"} if torch.backends.mps.is_available() else set())


def use_device(name: str, *, threads: int) -> torch.device:
    """Sets this process up for the device.

    It runs one kernel there, so that a torch that does not suit the GPU fails now, and with a named reason.
    """
    torch.set_num_threads(threads)
    # Adam's moments decay into denormals, which slow a CPU down many times.
    torch.set_flush_denormal(True)
    keep_freed_memory()
    try:
        device = torch.device(name)
        if device.type == "cuda":
            device = torch.device("cuda", device.index or 0)
            torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0] if torch.version.cuda else "it is not a CUDA build"
        raise InputError(
            Reason.NO_GPU,
            f"torch {torch.__version__} cannot run a kernel on {name}: {cause}. "
            "Install a build of torch that suits this GPU and its driver.",
        ) from None
    return device
