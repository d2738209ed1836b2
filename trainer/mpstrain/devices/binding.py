"""Some simulators must be bound to their GPU for the whole process, before a task is built. These functions do so."""

import importlib
import os

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.devices import libcuda, visibility
from mpstrain.devices.routing import Route


def bind_warp(route: Route) -> None:
    try:
        # Warp is imported by name, because it brings numpy and only a collector should load it.
        warp = importlib.import_module("warp")
    except ModuleNotFoundError:
        raise InputError(
            Reason.INVALID_TASK,
            f"simulator {route.simulator} needs NVIDIA Warp, which is not installed. It comes with the mjwarp "
            "extra for a built-in robot, with the mjlab extra for a task of mjlab's, and with `pip install newton`.",
        ) from None
    # Otherwise Warp prints a banner, and a line for each of the dozens of modules that it loads.
    warp.config.log_level = warp.LOG_WARNING
    warp.set_device(route.collector_device)


def hide_other_gpus(route: Route) -> None:
    if route.ordinal == 0:
        return
    if libcuda.has_started():
        raise invalid(
            f"{route.simulator} takes the first visible GPU, and CUDA started before the others could be hidden. "
            f"Set {visibility.VISIBLE} to the one GPU, and use training.device=cuda."
        )
    listed = visibility.entries(os.environ)
    if listed is not None and route.ordinal >= len(listed):
        raise invalid(f"{visibility.VISIBLE} has no entry {route.ordinal}. Choose a device that it lists.")
    os.environ[visibility.VISIBLE] = listed[route.ordinal] if listed else str(route.ordinal)
