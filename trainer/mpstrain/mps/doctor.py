"""Checks each precondition of an MPS run, and gives its fix. Unlike the probe, it goes on after a failure."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.cuda import libcuda, nvml, toolchain
from mpstrain.cuda.toolchain import torch_build
from mpstrain.mps import discovery
from mpstrain.mps.control import CONTROL_PROGRAM, SERVER_PROGRAM, find_program
from mpstrain.mps.probe import check_capability, check_driver, check_platform
from mpstrain.mps.supervisor import choose_gpu


class Finding(NamedTuple):
    check: str
    result: Literal["passed", "failed", "skipped"]
    message: str
    reason: str | None = None


def examine(gpu_name: str | None) -> list[Finding]:
    findings: dict[str, Finding] = {}

    def check(name: str, look: Callable[[], object], needs: str | None = None) -> None:
        if needs and findings[needs].result != "passed":
            findings[name] = Finding(name, "skipped", f"mend the {needs} check first")
            return
        try:
            findings[name] = Finding(name, "passed", str(look()))
        except MpstrainError as error:
            findings[name] = Finding(name, "failed", error.message, error.reason)

    def daemon() -> discovery.Daemon:
        return discovery.find_daemon(choose_gpu(gpu_name).uuid)

    check("platform", _platform)
    check("programs", lambda: ", ".join(map(find_program, (CONTROL_PROGRAM, SERVER_PROGRAM))))
    check("torch", _torch)
    check("compiler", lambda: f"{toolchain.check_compiler(cuda=True)} builds with Python.h", needs="platform")
    check("gpu", lambda: _gpu(gpu_name), needs="platform")
    check("driver", _driver, needs="gpu")
    check("daemon", lambda: daemon().control.directory, needs="gpu")
    check("server", lambda: _server(daemon()), needs="daemon")
    return list(findings.values())


def _platform() -> str:
    check_platform()
    return "Linux"


def _torch() -> str:
    if major := torch_build().cuda_major:
        return f"built for CUDA {major}"
    raise MpstrainError(Reason.NO_GPU, "torch is not a CUDA build, so it cannot train on a GPU. Install one.")


def _gpu(name: str | None) -> nvml.Gpu:
    gpu = choose_gpu(name)
    check_capability(gpu)
    return gpu


def _driver() -> str:
    check_driver()
    return "supports CUDA {}.{}".format(*libcuda.driver_version())


def _server(daemon: discovery.Daemon) -> str:
    server = next(iter(daemon.control.servers()), None)
    if server is None:
        complaint = "the daemon has no server yet. `mpstrain probe` starts one, or says why not."
    elif daemon.control.has_faulted(server):
        complaint = (
            f"a client's GPU fault hit the server (PID {server}), which takes no new client until the old ones have "
            f"left. End the processes {daemon.control.clients(server)}."
        )
    else:
        return f"PID {server}"
    raise MpstrainError(Reason.SERVER_UNAVAILABLE, complaint)
