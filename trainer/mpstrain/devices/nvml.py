"""Lists GPUs without starting CUDA, which would fix this process inside or outside MPS for good."""

from dataclasses import dataclass

import pynvml

from mpstrain.contract.errors import InputError
from mpstrain.contract.reasons import Reason
from mpstrain.devices import uuids
from mpstrain.devices.deadline import within

# Without persistence mode, NVML wakes each GPU first, which takes seconds.
_DEADLINE_S = 30.0


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    mig: bool = False

    def __str__(self) -> str:
        return f"{uuids.display(self.uuid)} ({self.name})"


def list_gpus() -> list[Gpu]:
    """At least one GPU, in PCI bus order. Raises InputError."""
    try:
        if gpus := within(_DEADLINE_S, _ask):
            return gpus
        found = "NVML lists no GPU"
    except pynvml.NVMLError as error:
        found = f"NVML does not answer ({error})"
    except TimeoutError:
        found = f"NVML gave no answer in {_DEADLINE_S:g} s"
    raise InputError(
        Reason.NO_GPU,
        f"{found}, and CUDA MPS needs an NVIDIA GPU with its driver. Check that `nvidia-smi -L` works here.",
    )


def _ask() -> list[Gpu]:
    pynvml.nvmlInit()
    try:
        return [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()


def _describe(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        mig = pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    except pynvml.NVMLError_NotSupported:
        mig = False
    return Gpu(uuids.canonical(pynvml.nvmlDeviceGetUUID(handle)), pynvml.nvmlDeviceGetName(handle), mig)
