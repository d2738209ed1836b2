"""GPUs are compared by UUID, which NVML, torch and the driver each spell differently."""

from uuid import UUID


def canonical(value: str | bytes) -> str:
    """Returns 32 upper-case hex digits, from any spelling or the driver's 16 raw bytes. Raises ValueError."""
    if isinstance(value, bytes):
        return UUID(bytes=value).hex.upper()
    return UUID(value.strip().lower().removeprefix("gpu-")).hex.upper()


def display(uuid: str) -> str:
    """Spells the UUID as `nvidia-smi -L` prints it and CUDA_VISIBLE_DEVICES takes it."""
    return f"GPU-{UUID(uuid)}"
