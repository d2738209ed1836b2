"""Lists GPUs without starting CUDA, which would fix this process inside or outside MPS for good.

GPUs are compared by UUID, which NVML, torch and the driver each spell differently. A call into a driver library cannot
be interrupted, and hangs when the driver or an MPS daemon does, so each gets a deadline.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar
from uuid import UUID

import pynvml

from mpstrain.api.errors import InputError, Reason

# Without persistence mode, NVML wakes each GPU first, which takes seconds.
_DEADLINE_S = 30.0

Answer = TypeVar("Answer")


def canonical_uuid(value: str | bytes) -> str:
    """Returns 32 upper-case hex digits, from any spelling or the driver's 16 raw bytes. Raises ValueError."""
    if isinstance(value, bytes):
        return UUID(bytes=value).hex.upper()
    return UUID(value.strip().lower().removeprefix("gpu-")).hex.upper()


def display_uuid(uuid: str) -> str:
    """Spells the UUID as `nvidia-smi -L` prints it and CUDA_VISIBLE_DEVICES takes it."""
    return f"GPU-{UUID(uuid)}"


def within(seconds: float, function: Callable[[], Answer]) -> Answer:
    """Returns the result of `function`, or raises TimeoutError. A call that hangs is left behind in a daemon thread."""
    outcome: Future[Answer] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome.result(seconds)


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    mig: bool = False
    # This is the compute capability, as in sm_90, or None where NVML does not say.
    capability: int | None = None
    # This is NVML's error for a GPU that it counts but cannot describe. That GPU has no UUID, but keeps its number.
    fault: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.fault})" if self.fault else f"{display_uuid(self.uuid)} ({self.name})"


class NoGpuListed(InputError):
    def __init__(self, found: str) -> None:
        advice = "CUDA MPS needs an NVIDIA GPU with its driver. Check that `nvidia-smi -L` works here."
        super().__init__(Reason.NO_GPU, f"{found}, and {advice}")
        self.found = found


def list_gpus() -> list[Gpu]:
    """Returns the GPUs in PCI bus order. Raises InputError unless at least one works."""
    try:
        gpus = _ask(lambda: [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())])
        if not all(gpu.fault for gpu in gpus):
            return gpus
        found = f"NVML cannot use {', '.join(map(str, gpus))}" if gpus else "NVML lists no GPU"
    except pynvml.NVMLError as error:
        found = f"NVML does not answer ({error})"
    except TimeoutError:
        found = f"NVML gave no answer in {_DEADLINE_S:g} s"
    raise NoGpuListed(found)


def processes_on(gpu: Gpu) -> set[int] | None:
    """Returns the PIDs of the GPU's CUDA processes, or None where NVML does not say.

    In a container, they may be the host's PIDs.
    """

    def look() -> set[int]:
        handle = pynvml.nvmlDeviceGetHandleByUUID(display_uuid(gpu.uuid))
        return {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}

    try:
        return _ask(look)
    except (pynvml.NVMLError, TimeoutError):
        return None


def free_memory() -> dict[str, int]:
    """Returns each GPU's free bytes by its UUID. A GPU of which NVML cannot say that is left out."""
    found = {}

    def look() -> None:
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                found[canonical_uuid(pynvml.nvmlDeviceGetUUID(handle))] = pynvml.nvmlDeviceGetMemoryInfo(handle).free

    with contextlib.suppress(pynvml.NVMLError, TimeoutError):
        _ask(look)
    return found


def _ask(question: Callable[[], Answer]) -> Answer:
    def session() -> Answer:
        pynvml.nvmlInit()
        try:
            return question()
        finally:
            pynvml.nvmlShutdown()

    return within(_DEADLINE_S, session)


def _describe(index: int) -> Gpu:
    try:
        return _describe_working(index)
    except pynvml.NVMLError as error:
        return Gpu("", f"GPU {index}", fault=str(error))


def _describe_working(index: int) -> Gpu:
    handle, mig, capability = pynvml.nvmlDeviceGetHandleByIndex(index), False, None
    with contextlib.suppress(pynvml.NVMLError_NotSupported):
        mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    with contextlib.suppress(pynvml.NVMLError_NotSupported):
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        capability = 10 * major + minor
    return Gpu(canonical_uuid(pynvml.nvmlDeviceGetUUID(handle)), pynvml.nvmlDeviceGetName(handle), mig, capability)
