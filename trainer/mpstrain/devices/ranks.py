"""Decides which CUDA device this process takes, from `training.devices` and its launcher's variables."""

import os
from dataclasses import dataclass

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.config.settings import Training
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason


@dataclass(frozen=True)
class Placement:
    # This is None without `training.devices`, and the learner's device then decides.
    index: int | None
    warnings: tuple[str, ...] = ()


def place(devices: list[int] | None) -> Placement:
    if devices is None:
        return Placement(None)
    rank = _variable("RANK", 0)
    if "LOCAL_RANK" in os.environ:
        if len(devices) != (world_size := _variable("WORLD_SIZE", 1)):
            raise invalid(
                f"training.devices lists {len(devices)} GPUs, but WORLD_SIZE is {world_size}. List one a rank."
            )
        rank = _variable("LOCAL_RANK", 0)
        # Some launchers narrow the visible GPUs to the list, and they are then numbered from 0. torchrun does not.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible and len(visible.split(",")) == len(devices):
            devices = list(range(len(devices)))
    if rank < len(devices):
        index = devices[rank]
    else:
        raise invalid(f"RANK is {rank}, but training.devices={devices} has no such entry. List one GPU a rank.")
    if rank > 0 and index == 0 and len(devices) > 1:
        warning = f"rank {rank} resolves to device 0, which is usually rank 0's. Check training.devices={devices}."
        return Placement(index, (warning,))
    return Placement(index)


def refuse_several(training: Training) -> None:
    if len(training.devices or ()) > 1:
        found = f"training.devices={training.devices} names several GPUs"
    elif (world_size := _variable("WORLD_SIZE", 1)) > 1:
        found = f"WORLD_SIZE is {world_size}"
    elif (rank := _variable("RANK", 0)) > 0:
        found = f"RANK is {rank}"
    else:
        return
    raise InputError(
        Reason.UNSUPPORTED_TOPOLOGY, f"{found}, but a run is one rank on one GPU. Start one run for each GPU."
    )


def cuda_ordinal(training: Training) -> int:
    """Returns the N of the learner's `cuda:N`, for a run that is on CUDA."""
    listed = place(training.devices).index
    named = ordinal_of(training.device) if ":" in training.device else None
    if listed is not None and named not in (None, listed):
        raise invalid(
            f"training.device={training.device} and training.devices={training.devices} disagree. Remove one."
        )
    return listed or named or 0


def ordinal_of(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise invalid(f"the variable {name} is {text!r:.80}, not a count. Correct or unset it.")
    return int(text)
