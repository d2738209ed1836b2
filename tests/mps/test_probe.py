"""Every reason of the probe: against NVIDIA's real daemon where that can show it, else the simulated GPU."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from mpstrain.cuda.nvml import canonical_uuid
from mpstrain.cuda.toolchain import TorchBuild
from tests.testbed.node.layout import GPUS

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="another user's files and a PID namespace need root")
# Root, less its right to pass by file modes.
AS_A_USER = ("setpriv", "--bounding-set=-dac_override,-dac_read_search", sys.executable, "-m", "mpstrain")
ELSEWHERE = ("unshare", "--pid", "--fork", "--kill-child")
A, B = map(canonical_uuid, GPUS)


@pytest.fixture
def cpu_torch(tmp_path):
    """The probe reads which CUDA torch was built for. The real 535 and 550 drivers are older than today's."""
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError('the probe must not import torch')")
    (tmp_path / "torch/version.py").write_text("cuda = None\n")
    return {"PYTHONPATH": tmp_path}


def test_two_clients_of_one_server_pass_every_check(simulated):
    simulated.bare_daemon()
    found = simulated.probe(simulated.explicit, code=0)
    assert (found["validated"], found["effective"], found["learner_gpu_uuid"], found["collector_gpu_uuid"]) == (
        True,
        "mps",
        A,
        A,
    )
    assert list(found["checks"].items()) == [
        (name, "passed") for name in ("topology", "gpu", "daemon", "context", "attribute", "clients")
    ]
    assert str(found["server_pid"]) == simulated.ask("get_server_list").stdout.strip()
    assert len({found["server_pid"], found["learner_pid"], found["collector_pid"]}) == 3


@pytest.mark.parametrize(
    ("env", "words", "reason", "said"),
    [
        ({}, ["training.device=cpu"], "UnsupportedTopology", "the CPU"),
        ({}, ["training.device=mps"], "UnsupportedTopology", "Apple's Metal"),
        ({}, ["training.devices=[0,1]"], "UnsupportedTopology", "several GPUs"),
        ({"WORLD_SIZE": 2}, [], "UnsupportedTopology", "WORLD_SIZE is 2"),
        ({"SIMULATED_FAULTS": "mig"}, [], "UnsupportedTopology", "MIG"),
        ({"SIMULATED_GPUS": ""}, [], "NoGpu", "lists no GPU"),
        ({}, ["training.device=cuda:2"], "NoGpu", "2 of 2 GPUs are visible"),
        ({"SIMULATED_FAULTS": "unlike-gpus"}, [], "GpuMismatch", "PCI_BUS_ID"),
        ({"CUDA_VISIBLE_DEVICES": 1}, [], "GpuMismatch", f"serves {GPUS[0]}, and the run is for {GPUS[1]}"),
        ({"CUDA_VISIBLE_DEVICES": 1, "SIMULATED_FAULTS": "ignores-visibility"}, [], "GpuMismatch", f"got {GPUS[0]}"),
        ({"SIMULATED_FAULTS": "bypasses-mps"}, [], "NotAttached", "outside MPS"),
        ({"SIMULATED_FAULTS": "bypasses-mps,cuda-12.2"}, [], "NotAttached", "not both of"),
    ],
)
def test_a_daemon_that_answers_is_not_enough(simulated, cpu_torch, env, words, reason, said):
    simulated.bare_daemon()
    found = simulated.probe(simulated.explicit | cpu_torch | env, *words)
    assert (found["reason"], found["validated"], found["effective"]) == (reason, False, None)
    assert said in found["message"]


def test_a_broken_gpu_is_named_and_does_not_hide_the_other(simulated):
    lost = {"SIMULATED_FAULTS": "first-gpu-lost"}
    found = simulated.probe(lost)
    assert found["reason"] == "NoGpu"
    assert "cuda:0 is GPU 0 (GPU is lost), which does not work" in found["message"]
    assert GPUS[1] in found["message"]
    simulated.env |= lost
    simulated.start("--gpu=1")
    for name in (GPUS[1], 1):
        assert simulated.probe({"CUDA_VISIBLE_DEVICES": name}, code=0)["learner_gpu_uuid"] == B
    assert "NVML cannot use GPU 0" in simulated.probe({"SIMULATED_GPUS": GPUS[0]})["message"]


def test_a_server_that_cannot_start_is_refused_with_its_own_cause(real, cpu_torch):
    real.bare_daemon()
    found = real.probe(real.explicit | cpu_torch)
    assert (found["reason"], found["checks"]["daemon"]) == ("ServerUnavailable", "passed")
    assert "CUDA error 805" in found["message"]
    assert "no CUDA-capable device" in found["message"]


def test_a_driver_older_than_torch_needs_is_refused(real, cpu_torch, tmp_path):
    (tmp_path / "torch/version.py").write_text("cuda: Optional[str] = '13.0'\n")
    assert real.probe(cpu_torch)["reason"] == "DriverTooOld"


def test_a_gpu_too_old_for_the_installed_torch_is_refused_before_cuda_starts(simulated):
    simulated.bare_daemon()
    old = simulated.explicit | {"SIMULATED_FAULTS": "old-gpu"}
    found = simulated.probe(old)
    assert (found["reason"], found["checks"]) == ("UnsupportedGpu", {"topology": "passed", "gpu": "failed"})
    assert "compute capability 7.0, and torch has kernels only for 7.5, 8.0" in found["message"]
    assert "an older CUDA" in simulated.mpstrain("mps", "doctor", env=old, code=1).stdout


@pytest.mark.parametrize(
    ("ptx", "capability", "runs"),
    [((), 75, True), ((), 89, True), ((), 72, False), ((), 90, False), ((80,), 120, True)],
)
def test_machine_code_serves_its_own_generation_and_ptx_all_later_ones(ptx, capability, runs):
    assert TorchBuild(13, binaries=(75, 80), ptx=ptx).runs_on(capability) == runs


def test_a_missing_a_frozen_and_a_stale_daemon_and_a_long_path_are_each_refused_before_cuda_starts(real, cpu_torch):
    def refusal(changes=None):
        found = real.probe(real.explicit | cpu_torch | (changes or {}))
        assert found["checks"] == {"topology": "passed", "gpu": "passed", "daemon": "failed"}
        return f"{found['reason']}: {found['message']}"

    assert refusal({"CUDA_MPS_PIPE_DIRECTORY": ""}).startswith("NoLiveDaemon: ")
    assert refusal().startswith("ControlPipeMissing: ")
    assert "has 88 bytes" in refusal({"CUDA_MPS_PIPE_DIRECTORY": f"{real.home}/".ljust(88, "x")})
    daemon = real.bare_daemon()
    daemon.send_signal(signal.SIGSTOP)
    assert refusal().startswith(f"DaemonUnreachable: the MPS daemon at {real.pipes} is frozen")
    daemon.kill()
    daemon.wait()
    assert "its socket is stale" in refusal()


@needs_root
def test_another_users_daemon_or_folder_is_refused_before_cuda_starts(real, cpu_torch):
    real.bare_daemon()
    os.chown(real.pipes / "control", 12345, 12345)
    found = real.probe(real.explicit | cpu_torch)
    assert (found["reason"], "context" in found["checks"]) == ("DaemonOwnerMismatch", False)
    os.chown(real.home, 12345, 12345)
    assert real.probe(real.explicit | cpu_torch, program=AS_A_USER)["reason"] == "ControlPipeDenied"


@needs_root
def test_a_daemon_in_the_default_directory_is_not_joined(real, cpu_torch):
    real.bare_daemon()
    default = Path("/tmp/nvidia-mps")
    if not default.exists():
        default.mkdir()
        real.cleanups.callback(default.rmdir)
    # In a mount namespace of its own, as the container toolkit would put the host's there.
    script = f'mount --bind {real.pipes} {default} && test -S {default}/control && exec "$@"'
    program = ("unshare", "--mount", "sh", "-c", script, "-", sys.executable, "-m", "mpstrain")
    assert real.probe(cpu_torch, program=program)["reason"] == "NoLiveDaemon"
    assert "NEW CLIENT" not in (real.home / "control.log").read_text()


@needs_root
def test_across_pid_namespaces_the_attribute_decides_and_with_neither_it_is_refused(simulated, cpu_torch):
    simulated.bare_daemon(wrapper=ELSEWHERE)
    checks = simulated.probe(simulated.explicit, code=0)["checks"]
    assert (checks["attribute"], checks["clients"]) == ("passed", "unavailable")
    found = simulated.probe(simulated.explicit | cpu_torch | {"SIMULATED_FAULTS": "cuda-12.2"})
    assert (found["reason"], "another PID namespace" in found["message"]) == ("NotAttached", True)


def test_with_a_driver_too_old_for_the_attribute_the_client_list_decides(simulated, cpu_torch):
    simulated.bare_daemon()
    checks = simulated.probe(simulated.explicit | cpu_torch | {"SIMULATED_FAULTS": "cuda-12.2"}, code=0)["checks"]
    assert (checks["attribute"], checks["clients"]) == ("unavailable", "passed")


@pytest.mark.parametrize("faults", ["", "cuda-12.2"])
def test_a_run_that_did_not_ask_for_mps_still_sees_an_ambient_daemon(simulated, faults):
    look = "from mpstrain.mps.probe import *; print(observe('cuda:0', 'cuda:0', Worker()).model_dump_json())"

    def effective():
        done = simulated.mpstrain(
            "-c", look, program=[sys.executable], env=simulated.explicit | {"SIMULATED_FAULTS": faults}
        )
        return json.loads(done.stdout)["effective"]

    assert effective() is None
    simulated.bare_daemon()
    assert effective() == "mps"
