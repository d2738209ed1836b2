"""Chooses the learner's device, and tells each simulator in the way that it expects.

A simulator left to itself takes the first GPU, whichever one the learner is on. Some must be bound to their GPU for the
whole process, before a task is built.
"""

import importlib
import os
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mpstrain.api.errors import InputError, Reason
from mpstrain.config.keys import invalid
from mpstrain.config.registry import find_simulator
from mpstrain.config.request import Request
from mpstrain.config.schema import Training
from mpstrain.cuda import libcuda, visibility
from mpstrain.cuda.toolchain import torch_build

ALLOW_CPU_CARRIER = "MPSTRAIN_ALLOW_CUDA_LEARNER_CPU_CARRIER"


@dataclass(frozen=True)
class Route:
    simulator: str
    # Each device is named as its own process must name it.
    learner_device: str
    collector_device: str
    options: Mapping[str, object]
    # This is the index of the collector's GPU among those that are visible before `bind`.
    ordinal: int = 0


_KIND_NAMES = {"cuda": "an NVIDIA GPU", "rocm": "ROCm", "mps": "Apple's Metal", "cpu": "the CPU"}


def choose_learner_device(training: Training, available: Callable[[], set[str]]) -> str:
    """Returns the learner's device. `available` names what torch can use, of cuda, rocm and mps. Raises InputError."""
    if training.cuda_process_sharing == "mps":
        # The probe leaves one GPU visible. Asking torch would start CUDA outside MPS.
        return "cuda:0"
    refuse_several(training)
    on_cuda = training.device.startswith("cuda") or training.devices is not None
    needs_cuda = on_cuda or training.collector_tensor_device == "cuda"
    if training.device == "cpu" and not needs_cuda:
        return "cpu"
    kinds = available()
    has_cuda = bool(kinds & {"cuda", "rocm"})
    if needs_cuda and not has_cuda:
        raise InputError(
            Reason.NO_GPU,
            "the run asks for CUDA, but torch finds no GPU. Check `nvidia-smi -L` and that torch is a CUDA "
            "build, or set training.device=cpu and leave the other device keys unset.",
        )
    if on_cuda or (training.device == "auto" and has_cuda):
        return f"cuda:{cuda_ordinal(training)}"
    if training.device == "mps" and "mps" not in kinds:
        raise InputError(
            Reason.NO_GPU,
            "training.device=mps is Apple's Metal, which torch does not find here. "
            "For CUDA MPS, set training.cuda_process_sharing=mps instead.",
        )
    return "mps" if "mps" in kinds and training.device != "cpu" else "cpu"


def route(request: Request, learner_device: str) -> Route:
    """Decides the collector's device. Raises InputError for a simulator and devices that cannot work together."""
    kind = learner_device.partition(":")[0]
    ordinal = ordinal_of(learner_device)
    if kind == "cuda":
        kind = "rocm" if torch_build().rocm else kind
        learner_device = f"cuda:{ordinal}"
    simulator = request.simulator_for(cuda=kind == "cuda")
    carrier = request.training.collector_tensor_device
    entry = find_simulator(simulator)
    if entry.on_host:
        return Route(simulator, learner_device, _host_carrier(carrier, learner_device, kind), {})

    if kind not in entry.learners:
        needed = " or ".join(_KIND_NAMES[name] for name in entry.learners)
        raise invalid(
            f"simulator {simulator} needs the learner on {needed}, but it is on {_KIND_NAMES[kind]}. "
            "Change training.device, or choose another simulator with --sim."
        )
    if carrier != "auto" and not learner_device.startswith(carrier):
        raise invalid(
            f"training.collector_tensor_device={carrier} is for simulators on the host, and {simulator} "
            f"keeps its tensors on {learner_device}. Leave it at auto."
        )
    on_gpu = kind != "cpu"
    index, device = (0, "cuda:0") if entry.takes_first_gpu and on_gpu else (ordinal, learner_device)
    options: dict[str, object] = {}
    if entry.device_name_option:
        options[entry.device_name_option] = device
    # An index names a GPU, so on the CPU there is none to give.
    if entry.device_index_option and on_gpu:
        options[entry.device_index_option] = index
    return Route(simulator, learner_device, device, options, ordinal)


def bind(route: Route) -> None:
    """Binds the simulator to its GPU. The collector calls this before it touches CUDA or builds the environment."""
    if binder := find_simulator(route.simulator).binder:
        pkgutil.resolve_name(binder)(route)


def _host_carrier(carrier: str, learner_device: str, kind: str) -> str:
    on_cuda = kind in ("cuda", "rocm")
    if carrier == "cpu" and kind == "cuda" and os.environ.get(ALLOW_CPU_CARRIER) != "1":
        raise invalid(
            "training.collector_tensor_device=cpu would run the policy on the CPU beside a CUDA learner. "
            f"Leave it at auto, or set {ALLOW_CPU_CARRIER}=1 if that is what you want."
        )
    if carrier == "cpu" or (carrier == "auto" and not on_cuda):
        return "cpu"
    return learner_device if on_cuda else "cuda:0"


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
    listed = _listed_gpu(training.devices)
    named = ordinal_of(training.device) if ":" in training.device else None
    if listed is not None and named not in (None, listed):
        raise invalid(
            f"training.device={training.device} and training.devices={training.devices} disagree. Remove one."
        )
    return listed or named or 0


def ordinal_of(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def _listed_gpu(devices: list[int] | None) -> int | None:
    """Returns the index of the one GPU in `training.devices`, among those that are visible."""
    if devices is None:
        return None
    if rank := _variable("LOCAL_RANK", 0):
        raise invalid(f"LOCAL_RANK is {rank}, but training.devices={devices} has no such entry. Unset one.")
    # Some launchers narrow the visible GPUs to the list, and they are then numbered from 0. torchrun does not.
    is_narrowed = "LOCAL_RANK" in os.environ and len(visibility.entries(os.environ) or ()) == 1
    return 0 if is_narrowed else devices[0]


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise invalid(f"the variable {name} is {text!r:.80}, not a count. Correct or unset it.")
    return int(text)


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
