"""Tells whether a run that did not ask for MPS is under a daemon anyway, which would spoil it as a baseline."""

import contextlib
import os
from pathlib import Path

from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.evidence import ProcessSharing
from mpstrain.devices import libcuda, ranks
from mpstrain.host.worker import Worker
from mpstrain.mps.control import PIPE_VARIABLE, Control

_NVIDIA_DEFAULT = "/tmp/nvidia-mps"
_CONTEXT_S = 120.0


def observe(learner_device: str, collector_device: str, collector: Worker) -> ProcessSharing:
    """Returns the evidence of what both processes use.

    Call it only once the collector is bound to its device, because it starts CUDA there.
    """
    contexts = {}
    if learner_device.startswith("cuda"):
        contexts["learner"] = libcuda.open_context(ranks.ordinal_of(learner_device))
    if collector_device.startswith("cuda"):
        ordinal = ranks.ordinal_of(collector_device)
        contexts["collector"] = collector.call(libcuda.open_context, ordinal, timeout=_CONTEXT_S)
    values: dict[str, object] = {"learner_device": learner_device, "collector_device": collector_device}
    control = Control(Path(os.environ.get(PIPE_VARIABLE) or _NVIDIA_DEFAULT))
    for role, context in contexts.items():
        # ROCm calls its devices cuda, and has no libcuda.
        if isinstance(context, libcuda.Context):
            values |= {f"{role}_gpu_uuid": context.uuid, f"{role}_pid": context.pid}
            if context.under_mps or (context.under_mps is None and _lists(control, context.pid)):
                values |= {"effective": "mps", "control_pipe": str(control.socket)}
    return ProcessSharing.model_validate(values)


def _lists(control: Control, pid: int) -> bool:
    with contextlib.suppress(MpstrainError):
        return any(pid in control.clients(server) for server in control.servers())
    return False
