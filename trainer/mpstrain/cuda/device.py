"""Sets a process up for its torch device: its threads, its allocator, its matmul kernels and its pinned memory."""

import contextlib
import ctypes
import logging
import platform
import weakref
from typing import Any

import torch
from numpy.typing import NDArray

from mpstrain.api.errors import InputError, Reason
from mpstrain.cuda import libcuda

log = logging.getLogger(__name__)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# Below this many multiplications in a pass through the critics, oneDNN's cost for each call outweighs its speed.
_LARGE = 10**7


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


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Larger blocks still go back at once, so the peak grows little.
        mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


def has_bfloat16(device: torch.device) -> bool:
    """Returns whether the device has bfloat16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def choose_matmul_kernels(device: torch.device, multiplications: int) -> None:
    """Chooses the kernels for all float32 matmuls of this process."""
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    elif has_bfloat16(device) and not torch.cpu.get_capabilities().get("amx_bf16"):
        # This moves matmuls from MKL to oneDNN, which is twice as fast on AMD. Only with AMX would it round them.
        mode = "bf16" if multiplications > _LARGE else "ieee"
        torch.backends.mkldnn.matmul.fp32_precision = mode  # type: ignore[attr-defined]


def pin(array: NDArray[Any], device: torch.device) -> None:
    """Pins the array for as long as it lives. On anything but an NVIDIA GPU, this does nothing.

    The array must share no page with other data.
    """
    if device.type != "cuda" or torch.version.hip:
        return
    address = array.ctypes.data
    try:
        libcuda.pin(address, array.nbytes)
    except libcuda.CudaError as error:
        log.warning("could not pin %s bytes, so their copies are slower: %s.", f"{array.nbytes:,}", error.text)
    else:
        weakref.finalize(array, _unpin, address).atexit = False


def _unpin(address: int) -> None:
    with contextlib.suppress(libcuda.CudaError):
        libcuda.unpin(address)
