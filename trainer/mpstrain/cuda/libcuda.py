"""Wraps the few CUDA driver calls that we make ourselves.

Most of them show which GPU a process got, and whether it got it through MPS.
"""

import os
from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from dataclasses import dataclass

from mpstrain.cuda.nvml import canonical_uuid

NO_DEVICE = 100
INVALID_DEVICE = 101
SERVER_NOT_READY = 807

_LIBRARY = "libcuda.so.1"
_NOT_INITIALIZED = 3
_MPS_ENABLED = 133
_MPS_ENABLED_SINCE = (12, 3)


@dataclass(frozen=True)
class Context:
    pid: int
    uuid: str
    # This is None where the driver is too old to say.
    under_mps: bool | None


class CudaError(Exception):
    def __init__(self, code: int | None, text: str) -> None:
        super().__init__(code, text)
        self.code = code
        self.text = text


def driver_version() -> tuple[int, int]:
    """Returns the newest CUDA version that the driver supports. This does not start CUDA."""
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value // 1000, version.value % 1000 // 10


def open_context(ordinal: int) -> Context | CudaError:
    """Starts CUDA and keeps the device's primary context, which torch and Warp go on to use.

    An error is returned and not raised, so that it keeps its code on its way out of another process.
    """
    device, context, uuid, enabled = c_int(), c_void_p(), create_string_buffer(16), c_int()
    try:
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), ordinal)
        _call("cuDevicePrimaryCtxRetain", byref(context), device)
        _call("cuCtxSetCurrent", context)
        _call("cuCtxGetDevice", byref(device))
        _call("cuDeviceGetUuid", uuid, device)
        under_mps = None
        if driver_version() >= _MPS_ENABLED_SINCE:
            _call("cuDeviceGetAttribute", byref(enabled), _MPS_ENABLED, device)
            under_mps = enabled.value == 1
    except CudaError as error:
        return error
    return Context(os.getpid(), canonical_uuid(uuid.raw), under_mps)


def has_started() -> bool:
    """Returns whether anything in this process has started CUDA, which does not read its variables again after that."""
    try:
        library = CDLL(_LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(library.cuDeviceGetCount(byref(c_int())) != _NOT_INITIALIZED)


def pin(address: int, size: int) -> None:
    """Page-locks host memory for this thread's context. Unlike the runtime's call, a failure leaves no error behind."""
    _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), 0)


def unpin(address: int) -> None:
    _call("cuMemHostUnregister", c_void_p(address))


def _call(name: str, *args: object) -> None:
    try:
        library = CDLL(_LIBRARY)
    except OSError as error:
        raise CudaError(None, str(error)) from None
    if code := getattr(library, name)(*args):
        text = c_char_p()
        library.cuGetErrorString(code, byref(text))
        raise CudaError(code, f"{name} gave CUDA error {code} ({(text.value or b'unknown').decode()})")
