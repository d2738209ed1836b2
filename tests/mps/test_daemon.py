"""The control client and the supervisor."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mpstrain.cuda.nvml import Gpu, canonical_uuid
from mpstrain.mps.control import Control
from mpstrain.mps.supervisor import Supervisor
from tests.testbed.commands import wait_until
from tests.testbed.node.layout import GPUS

# It holds the stand-in to what NVIDIA's program answers.
REPLIES = {
    "get_default_active_thread_percentage": "100.0",
    "get_server_list": "",
    "get_client_list 1": "Server 1 not found",
    "nonsense": 'Unknown command "nonsense"',
}


def test_the_stand_in_and_the_real_daemon_answer_alike(either):
    absent = either.ask("get_server_list")
    assert (absent.returncode, absent.stderr.strip()) == (1, "Cannot find MPS control daemon process")
    daemon = either.bare_daemon()
    for command, reply in REPLIES.items():
        done = either.ask(command)
        assert (done.returncode, done.stdout.strip()) == (0, reply)
    either.ask("quit -t 1")
    assert daemon.wait(30) == 0
    assert (either.pipes / "control").is_socket()


def test_200_concurrent_queries_give_no_wrong_answer_and_2000_do_not_hang_the_supervisor(real, monkeypatch):
    real.enter(monkeypatch)
    with Supervisor(Gpu(canonical_uuid(GPUS[0]), "absent"), real.pipes, real.home) as supervisor:
        supervisor.wait_for_daemon()
        with ThreadPoolExecutor(8) as callers:
            replies = callers.map(lambda n: Control(real.pipes).ask(f"get_client_list {n}"), range(1, 201))
            assert list(replies) == [f"Server {n} not found" for n in range(1, 201)]
        for _ in range(2000):
            supervisor.control.check_health()
    assert "Exit with status 0" in (real.home / "control.log").read_text()
    assert (real.home / "control.log").stat().st_size < 10_000


def serve(machine, *words):
    return "mps", "serve", f"--pipe-dir={machine.pipes}", f"--failure-file={machine.home / 'failure'}", *words


def failure(machine):
    return "{reason}: {message}".format_map(json.loads((machine.home / "failure").read_text()))


def test_a_sidecar_whose_server_dies_says_why_and_is_never_ready(real):
    real.mpstrain(*serve(real), code=1)
    assert failure(real).startswith("ServerUnavailable: ")
    assert "no CUDA-capable device is detected" in failure(real)
    real.mpstrain("mps", "ready", f"--pipe-dir={real.pipes}", code=1)
    assert real.ask("get_server_list").returncode == 1


def test_a_sidecar_with_no_gpu_names_the_other_allocation_modes(simulated):
    simulated.mpstrain(*serve(simulated), env={"SIMULATED_GPUS": ""}, code=1)
    assert failure(simulated).startswith("SidecarSeesNoGpu: ")
    assert all(mode in failure(simulated) for mode in ("dra", "devicePlugin", "inContainer"))


def test_a_sidecar_with_no_mps_programs_says_where_they_come_from(simulated):
    simulated.mpstrain(*serve(simulated), env={"PATH": "/nowhere"}, code=1)
    assert failure(simulated).startswith("MpsProgramsMissing: ")


def test_a_second_sidecar_leaves_the_first_ones_daemon_alone(either):
    either.bare_daemon()
    either.mpstrain(*serve(either), code=1)
    assert "already running" in failure(either)
    assert either.ask("get_default_active_thread_percentage").stdout.strip() == "100.0"


@pytest.mark.parametrize(
    ("own", "handed"), [(GPUS[1], GPUS[1]), ("1", GPUS[1]), ("void", f"runtime.nvidia.com/gpu={GPUS[1]}")]
)
def test_a_sidecar_hands_its_gpu_on_in_both_syntaxes_and_in_the_form_that_the_toolkit_takes(simulated, own, handed):
    variables = {"SIMULATED_GPUS": GPUS[1], "NVIDIA_VISIBLE_DEVICES": own, "PATH": "/nowhere"}
    simulated.mpstrain(*serve(simulated, f"--env-dir={simulated.home}"), env=variables, code=1)
    found = [(simulated.home / f"{syntax}.env").read_text() for syntax in ("bare", "quoted")]
    assert found == [f"GPU={handed}\n", f"GPU='{handed}'\n"]


def test_a_sidecar_that_sees_two_gpus_hands_on_neither(simulated):
    simulated.mpstrain(*serve(simulated, f"--env-dir={simulated.home}"), code=1)
    assert (failure(simulated).partition(":")[0], list(simulated.home.glob("*.env"))) == ("GpuMismatch", [])


@pytest.mark.parametrize("ending", ["SIGTERM", "server dies"])
def test_a_sidecar_is_ready_until_it_is_stopped_or_its_server_dies(simulated, ending):
    sidecar = simulated.started(*serve(simulated), env={"SIMULATED_GPUS": GPUS[1]}, stderr=subprocess.DEVNULL)
    wait_until(
        lambda: simulated.mpstrain("mps", "ready", f"--pipe-dir={simulated.pipes}", code=None).returncode == 0, "it"
    )
    server = psutil.Process(int(simulated.ask("get_server_list").stdout))
    daemon = server.parent()
    assert daemon.ppid() == sidecar.pid
    assert (daemon.environ()["CUDA_VISIBLE_DEVICES"], daemon.environ()["CUDA_MPS_PROTOCOL_VERSION"]) == (GPUS[1], "2")
    os.kill(*((sidecar.pid, signal.SIGTERM) if ending == "SIGTERM" else (server.pid, signal.SIGKILL)))
    assert sidecar.wait(30) == (0 if ending == "SIGTERM" else 1)
    assert "Cmd:quit" in (simulated.pipes / "control.log").read_text()
    assert not daemon.is_running()


@pytest.mark.parametrize(("logs_it", "patience_s"), [("", 1000), (",server-never-logs-ready", 0.5)])
def test_a_server_that_stays_initializing_until_its_first_client_counts_as_ready(
    simulated, monkeypatch, logs_it, patience_s
):
    simulated.env["SIMULATED_FAULTS"] = f"server-waits-for-a-client{logs_it}"
    simulated.enter(monkeypatch)
    monkeypatch.setattr("mpstrain.mps.supervisor._INITIALIZING_S", patience_s)
    with Supervisor(Gpu(canonical_uuid(GPUS[0]), "absent"), simulated.pipes, simulated.home) as supervisor:
        supervisor.wait_for_daemon()
        supervisor.start_server()
        assert supervisor.control.ask(f"get_server_status {supervisor.server}") == "INITIALIZING"
        simulated.mpstrain("mps", "ready", f"--pipe-dir={simulated.pipes}")
        assert simulated.probe(simulated.explicit, code=0)["server_pid"] == supervisor.server


def test_run_wraps_a_command_passes_on_signals_and_its_exit_code_and_cleans_up(simulated):
    assert json.loads(simulated.mpstrain("mps", "run", "--", "mpstrain", "probe", "--json").stdout)["validated"]
    script = "trap 'exit 7' TERM; echo up; while :; do sleep 0.1; done"
    wrapper = simulated.started(
        "mps", "run", "--", "sh", "-c", script, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    assert wrapper.stdout.readline() == "up\n"
    wrapper.terminate()
    assert wrapper.wait(30) == 7
    assert not list(simulated.home.iterdir())
