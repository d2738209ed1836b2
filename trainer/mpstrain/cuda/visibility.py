"""Reads CUDA_VISIBLE_DEVICES as the driver does, to learn which physical GPU `cuda:N` will be."""

import re
from collections.abc import Mapping, Sequence

from mpstrain.api.errors import InputError, Reason
from mpstrain.cuda.nvml import Gpu, display_uuid

VISIBLE = "CUDA_VISIBLE_DEVICES"
_INDEX = re.compile(r"[0-9]{1,9}")


def entries(environ: Mapping[str, str]) -> list[str] | None:
    """Returns the variable's entries, or None where it is unset and every GPU is visible."""
    text = environ.get(VISIBLE)
    return None if text is None else [entry.strip() for entry in text.split(",")]


def visible(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    listed = entries(environ)
    if listed is None:
        return list(gpus)
    found: list[Gpu] = []
    for entry in listed:
        gpu = _named(gpus, entry)
        if gpu is None:
            break
        if gpu in found:
            return []  # The driver rejects a list that names a GPU twice.
        found.append(gpu)
    return found


def resolve(gpus: Sequence[Gpu], ordinal: int, environ: Mapping[str, str]) -> Gpu:
    """Returns the whole GPU that `cuda:<ordinal>` means under `environ`. Raises InputError."""
    listed = entries(environ)
    if any(entry.startswith("MIG-") for entry in listed or ()):
        raise _mig(f"{VISIBLE} names a MIG instance")
    candidates = visible(gpus, environ)
    if ordinal >= len(candidates):
        setting = "" if listed is None else f" with {VISIBLE}={environ[VISIBLE]!r:.200}"
        raise InputError(
            Reason.NO_GPU,
            f"cuda:{ordinal} is needed, but {len(candidates)} of {len(gpus)} GPUs are visible{setting}. "
            f"Choose among {_listing(gpus)}.",
        )
    if (gpu := candidates[ordinal]).fault:
        raise InputError(
            Reason.NO_GPU,
            f"cuda:{ordinal} is {gpu}, which does not work. Set {VISIBLE} to the UUID of one of {_listing(gpus)}.",
        )
    by_number = listed is None or _INDEX.fullmatch(listed[ordinal])
    if by_number and not order_is_known(gpus, environ):
        raise InputError(
            Reason.GPU_MISMATCH,
            f"CUDA numbers unlike GPUs fastest first, so cuda:{ordinal} could be any of {_listing(gpus)}. "
            f"Set {VISIBLE} to a UUID, or CUDA_DEVICE_ORDER=PCI_BUS_ID.",
        )
    if gpu.mig:
        raise _mig(f"{gpu} is in MIG mode")
    return gpu


def order_is_known(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> bool:
    """Returns whether CUDA numbers these GPUs as NVML does, if none is broken. The probe goes on by UUID."""
    return len({gpu.name for gpu in gpus if not gpu.fault}) < 2 or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"


def _named(gpus: Sequence[Gpu], entry: str) -> Gpu | None:
    if _INDEX.fullmatch(entry):
        return gpus[int(entry)] if int(entry) < len(gpus) else None
    matches = [gpu for gpu in gpus if gpu.uuid and display_uuid(gpu.uuid).lower().startswith(entry.lower())]
    return matches[0] if entry.startswith("GPU-") and len(matches) == 1 else None


def _listing(gpus: Sequence[Gpu]) -> str:
    return ", ".join(str(gpu) for gpu in gpus if not gpu.fault)


def _mig(found: str) -> InputError:
    return InputError(Reason.UNSUPPORTED_TOPOLOGY, f"{found}, and an MPS run needs a whole GPU. Use one with MIG off.")
