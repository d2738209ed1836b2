"""Chooses the learner's device, and tells each simulator in the way that it expects.

A simulator left to itself takes the first GPU, whichever one the learner is on.
"""

import os
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.config.registry import find_simulator
from mpstrain.contract.config.settings import TrainConfig
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.devices import ranks
from mpstrain.devices.torch_build import torch_build

ALLOW_CPU_CARRIER = "MPSTRAIN_ALLOW_CUDA_LEARNER_CPU_CARRIER"


@dataclass(frozen=True)
class Route:
    simulator: str
    # Each device is named as its own process must name it.
    learner_device: str
    collector_device: str
    options: Mapping[str, object]
    warnings: tuple[str, ...] = ()
    # This is the index of the collector's GPU among those that are visible before `bind`.
    ordinal: int = 0


_KIND_NAMES = {"cuda": "an NVIDIA GPU", "rocm": "ROCm", "mps": "Apple's Metal", "cpu": "the CPU"}


def choose_learner_device(config: TrainConfig, available: Callable[[], set[str]]) -> str:
    """Returns the learner's device. `available` names what torch can use, of cuda, rocm and mps. Raises InputError."""
    training = config.training
    if training.cuda_process_sharing == "mps":
        # The probe leaves one GPU visible. Asking torch would start CUDA outside MPS.
        return "cuda:0"
    ranks.refuse_several(training)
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
        return f"cuda:{ranks.cuda_ordinal(training)}"
    if training.device == "mps" and "mps" not in kinds:
        raise InputError(
            Reason.NO_GPU,
            "training.device=mps is Apple's Metal, which torch does not find here. "
            "For CUDA MPS, set training.cuda_process_sharing=mps instead.",
        )
    return "mps" if "mps" in kinds and training.device != "cpu" else "cpu"


def route(config: TrainConfig, learner_device: str) -> Route:
    """Decides the collector's device. Raises InputError for a simulator and devices that cannot work together."""
    kind = learner_device.partition(":")[0]
    ordinal = ranks.ordinal_of(learner_device)
    warnings: tuple[str, ...] = ()
    if kind == "cuda":
        kind = "rocm" if torch_build().rocm else kind
        if config.training.cuda_process_sharing is None:
            placement = ranks.place(config.training.devices)
            ordinal, warnings = ordinal if placement.index is None else placement.index, placement.warnings
        learner_device = f"cuda:{ordinal}"
    simulator = config.simulator_for(cuda=kind == "cuda")
    carrier = config.training.collector_tensor_device
    entry = find_simulator(simulator)
    if entry.on_host:
        return Route(simulator, learner_device, _host_carrier(carrier, learner_device, kind), {}, warnings)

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
    return Route(simulator, learner_device, device, options, warnings, ordinal)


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
