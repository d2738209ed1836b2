"""Chooses the kernels that do an update's matmuls."""

import torch

# Below this many multiplications in a pass through the critics, oneDNN's cost for each call outweighs its speed.
_LARGE = 10**7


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
