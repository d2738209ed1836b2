"""Proves that the learner and the collector are clients of one MPS server, or refuses.

When MPS is misconfigured, CUDA carries on without it and says nothing. A daemon that answers proves little, so the last
three steps ask the two processes themselves, and then the daemon about them.

A run that did not ask for MPS is only observed, because a daemon that it is under anyway would spoil it as a baseline.
"""

import contextlib
import itertools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from mpstrain.api.errors import MpstrainError, ProbeRefused, Reason
from mpstrain.api.report import Check, CheckResult, ProcessSharing
from mpstrain.config.request import mps_obstacle
from mpstrain.config.schema import Training
from mpstrain.cuda import libcuda, nvml, routing, visibility
from mpstrain.cuda.nvml import display_uuid, within
from mpstrain.cuda.toolchain import torch_build
from mpstrain.host.process import Worker, WorkerDied, WorkerFailed
from mpstrain.mps import discovery
from mpstrain.mps.control import PIPE_VARIABLE, Control, logged_server_failure, server_process
from mpstrain.mps.watch import DaemonWatch, Watch

log = logging.getLogger(__name__)

# The first client waits for the server to start, which on a cold GPU takes seconds.
_CONTEXT_S = 60.0
# After a fault the server waits for its old clients, and one of ours that hangs leaves within 90 s.
_NOT_READY_S = 120.0
_RETRY_S = 2.0

_NVIDIA_DEFAULT = "/tmp/nvidia-mps"
_OBSERVE_S = 120.0


@dataclass(frozen=True)
class Proof:
    evidence: ProcessSharing
    # This is the very process that was checked, with its context still open.
    collector: Worker
    watch: Watch


def prove(training: Training, simulator: str | None, spawn: Callable[[], Worker] = Worker) -> Proof:
    """Runs the probe, and leaves this process attached to MPS with only that GPU visible. Raises ProbeRefused."""
    seen = _Findings()
    with seen.check("topology"):
        _check_topology(training, simulator)
    with seen.check("gpu"):
        gpu = visibility.resolve(nvml.list_gpus(), routing.cuda_ordinal(training), os.environ)
        check_driver()
        check_capability(gpu)
    with seen.check("daemon"):
        daemon = discovery.find_daemon(gpu.uuid)
        seen.values.update(control_pipe=str(daemon.control.socket), daemon=daemon.identity)

    # The daemon renumbers devices for its clients, so only a UUID keeps its meaning.
    os.environ.update(daemon.variables | {visibility.VISIBLE: display_uuid(gpu.uuid)})
    with contextlib.ExitStack() as on_refusal:
        with seen.check("context"):
            collector, context = _first_client(spawn)
            on_refusal.callback(collector.close, 1)
            contexts = {"collector": _accept("collector", context, daemon, gpu, seen)}
            contexts["learner"] = _accept("learner", _own_context(), daemon, gpu, seen)
        with seen.check("attribute"):
            _check_attribute(contexts, seen)
        with seen.check("clients"):
            server = _find_server(daemon, contexts, seen)
        on_refusal.pop_all()
    seen.values.update(server_pid=server, effective="mps", validated=True)
    return Proof(seen.evidence(), collector, DaemonWatch(daemon, server))


class _Findings:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {"configured": "mps"}
        self.checks: dict[Check, CheckResult] = {}

    def evidence(self) -> ProcessSharing:
        return ProcessSharing(**self.values, checks=self.checks)

    @contextlib.contextmanager
    def check(self, name: Check) -> Iterator[None]:
        try:
            yield
        except MpstrainError as error:
            if error.reason in (Reason.INVALID_CONFIG, Reason.MPS_LOST):
                raise
            self.checks[name] = "failed"
            raise ProbeRefused(error.reason, error.message, self.evidence()) from None
        self.checks.setdefault(name, "passed")


def check_platform() -> None:
    if sys.platform != "linux" or torch_build().rocm:
        found = "torch is built for ROCm" if sys.platform == "linux" else f"this is {sys.platform}"
        raise MpstrainError(
            Reason.UNSUPPORTED_TOPOLOGY,
            f"CUDA MPS needs Linux and an NVIDIA GPU, and {found}. Unset training.cuda_process_sharing.",
        )


def check_driver() -> None:
    try:
        version = libcuda.driver_version()
    except libcuda.CudaError as error:
        raise MpstrainError(
            Reason.NO_GPU, f"NVML lists a GPU, but libcuda is not usable ({error.text}). Repair the driver."
        ) from None
    if version[0] < (needed := torch_build().cuda_major or 0):
        raise MpstrainError(
            Reason.DRIVER_TOO_OLD,
            f"the driver supports CUDA {version[0]}.{version[1]}, and torch is built for CUDA {needed}. "
            "Upgrade the driver (CUDA 13 needs 580), or install a torch built for an older CUDA.",
        )


def check_capability(gpu: nvml.Gpu) -> None:
    """Refuses a GPU for which torch has no kernels. The probe runs no kernel, so it would otherwise pass there."""
    build = torch_build()
    if gpu.capability is None or build.runs_on(gpu.capability):
        return
    built = sorted({*build.binaries, *build.ptx})
    age = "an older" if gpu.capability < built[-1] else "a newer"
    raise MpstrainError(
        Reason.UNSUPPORTED_GPU,
        f"{gpu} has compute capability {gpu.capability / 10}, and torch has kernels only for "
        f"{', '.join(str(number / 10) for number in built)}. Use such a GPU, or a torch that is built for {age} CUDA.",
    )


def _check_topology(training: Training, simulator: str | None) -> None:
    check_platform()
    routing.refuse_several(training)
    if obstacle := mps_obstacle(training, simulator):
        raise MpstrainError(Reason.UNSUPPORTED_TOPOLOGY, f"{obstacle}, or unset training.cuda_process_sharing.")


def _first_client(spawn: Callable[[], Worker]) -> tuple[Worker, libcuda.Context | libcuda.CudaError]:
    """Starts the collector, and another in its place for as long as the server is not ready.

    A process keeps the result of its first `cuInit`, and the learner's cannot be replaced. So the collector goes first.
    """
    deadline = time.monotonic() + _NOT_READY_S
    for attempt in itertools.count():
        collector = spawn()
        context = _try(partial(collector.submit(libcuda.open_context, 0).result, _CONTEXT_S))
        if not _is_not_ready(context) or time.monotonic() > deadline:
            break
        collector.close(1)
        if attempt == 0:
            log.info("the MPS server is starting or recovering. Waiting up to %g s for it.", _NOT_READY_S)
        time.sleep(_RETRY_S)
    return collector, context


def _own_context() -> libcuda.Context | libcuda.CudaError:
    context = _try(lambda: within(_CONTEXT_S, lambda: libcuda.open_context(0)))
    if _is_not_ready(context):
        # Unlike a refusal, this has an exit code on which a Job starts a new process.
        raise MpstrainError(
            Reason.MPS_LOST, "the MPS server took the collector, and then was not ready for the learner. Run again."
        )
    return context


def _try(opener: Callable[[], libcuda.Context | libcuda.CudaError]) -> libcuda.Context | libcuda.CudaError:
    try:
        return opener()
    except TimeoutError:
        return libcuda.CudaError(None, f"CUDA did not start in {_CONTEXT_S:g} s")
    except (WorkerDied, WorkerFailed) as error:
        return libcuda.CudaError(None, f"its process {error}")


def _is_not_ready(context: libcuda.Context | libcuda.CudaError) -> bool:
    return isinstance(context, libcuda.CudaError) and context.code == libcuda.SERVER_NOT_READY


def _accept(
    role: str, context: libcuda.Context | libcuda.CudaError, daemon: discovery.Daemon, gpu: nvml.Gpu, seen: _Findings
) -> libcuda.Context:
    if isinstance(context, libcuda.CudaError):
        raise _no_context(role, context, daemon, gpu)
    seen.values |= {f"{role}_pid": context.pid, f"{role}_gpu_uuid": context.uuid, f"{role}_device": "cuda:0"}
    if context.uuid != gpu.uuid:
        raise MpstrainError(
            Reason.GPU_MISMATCH,
            f"the {role} got {display_uuid(context.uuid)}, and the run is for {gpu}. "
            "Start the daemon and the trainer on the same GPU.",
        )
    return context


def _no_context(role: str, error: libcuda.CudaError, daemon: discovery.Daemon, gpu: nvml.Gpu) -> MpstrainError:
    if error.code in (libcuda.NO_DEVICE, libcuda.INVALID_DEVICE):
        return MpstrainError(
            Reason.GPU_MISMATCH,
            f"the daemon at {daemon.control.directory} serves {_served_gpus(daemon)}, and the run is for {gpu}. "
            "Start the daemon and the trainer on the same GPU.",
        )
    if error.code == libcuda.SERVER_NOT_READY:
        return MpstrainError(
            Reason.SERVER_UNAVAILABLE,
            f"the MPS server took no new client in {_NOT_READY_S:g} s: {error.text}. After a GPU fault it waits until "
            "all its clients have left. End those that `mpstrain mps status` lists, or restart the daemon.",
        )
    cause = logged_server_failure(daemon.log_directory)
    advice = f'The server said: "{cause}".' if cause else "The daemon's log has the cause."
    return MpstrainError(
        Reason.SERVER_UNAVAILABLE,
        f"the daemon answers, but the {role} got no context: {error.text}. {advice} "
        "Check the GPU with `nvidia-smi`, then restart the daemon.",
    )


def _served_gpus(daemon: discovery.Daemon) -> str:
    for process in filter(None, map(server_process, daemon.control.servers())):
        with contextlib.suppress(psutil.Error, KeyError):
            return process.environ()[visibility.VISIBLE]
    return "another GPU"


def _check_attribute(contexts: dict[str, libcuda.Context], seen: _Findings) -> None:
    for role, context in contexts.items():
        if context.under_mps is None:
            seen.checks["attribute"] = "unavailable"
        elif not context.under_mps:
            raise _not_attached(f"the driver says that the {role}'s context is outside MPS")


def _find_server(daemon: discovery.Daemon, contexts: dict[str, libcuda.Context], seen: _Findings) -> int:
    pids = {context.pid for context in contexts.values()}
    clients = {server: daemon.control.clients(server) for server in daemon.control.servers()}
    for server, listed in clients.items():
        if server_process(server) and pids <= set(listed):
            return server
    # PIDs from another namespace cannot be compared with ours, though they can be counted.
    foreign = [server for server, listed in clients.items() if not server_process(server) and len(listed) > 1]
    if not foreign:
        raise _not_attached(f"the daemon's servers list the clients {clients}, not both of {sorted(pids)}")
    if seen.checks["attribute"] != "passed":
        raise MpstrainError(
            Reason.NOT_ATTACHED,
            "nothing can show that MPS is in effect: the daemon is in another PID namespace, and the driver "
            "is older than CUDA 12.3. Share the daemon's PID namespace, or upgrade the driver.",
        )
    seen.checks["clients"] = "unavailable"
    return foreign[0]


def _not_attached(found: str) -> MpstrainError:
    return MpstrainError(
        Reason.NOT_ATTACHED,
        f"{found}. CUDA went on without MPS: make sure that nothing starts CUDA before the trainer does, "
        "and that it shares /dev/shm and the pipe directory with the daemon.",
    )


def observe(learner_device: str, collector_device: str, collector: Worker) -> ProcessSharing:
    """Returns the evidence of what both processes use.

    Call it only once the collector is bound to its device, because it starts CUDA there.
    """
    contexts = {}
    if learner_device.startswith("cuda"):
        contexts["learner"] = libcuda.open_context(routing.ordinal_of(learner_device))
    if collector_device.startswith("cuda"):
        ordinal = routing.ordinal_of(collector_device)
        contexts["collector"] = collector.submit(libcuda.open_context, ordinal).result(_OBSERVE_S)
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
