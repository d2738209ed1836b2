"""Lets the GPU copy straight to and from memory that we already have, with no staging copy on the host."""

import contextlib
import logging
import weakref
from typing import Any

import torch
from numpy.typing import NDArray

from mpstrain.devices import libcuda

log = logging.getLogger(__name__)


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
