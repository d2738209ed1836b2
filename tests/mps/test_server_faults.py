"""A server that a GPU fault has hit, and clients that must leave it in a hurry. All of it is on the stand-in daemon."""

import json
import os
import re
import signal
import subprocess
import sys
import threading

import pytest

from mpstrain.api.errors import MpstrainError
from mpstrain.cuda.nvml import Gpu, canonical_uuid
from mpstrain.mps import discovery, supervisor, watch
from mpstrain.mps.control import Control
from tests.programs import has_ended, is_clean, summary, training
from tests.testbed.commands import wait_until
from tests.testbed.node.layout import GPUS

MPS = {"training.cuda_process_sharing": "mps", "algo.algo_params.use_compile": False}
PYTHON = (sys.executable, "-c")


def another_client(machine, directory):
    script = "from mpstrain.cuda import libcuda; import time; print(libcuda.open_context(0)); time.sleep(1000)"
    variables = {"CUDA_MPS_PIPE_DIRECTORY": directory, "PYTHONUNBUFFERED": 1}
    client = machine.started(script, program=PYTHON, env=variables, stdout=subprocess.PIPE)
    assert "under_mps=True" in client.stdout.readline()
    return client


def evicted(machine):
    return [
        int(pid) for pid in re.findall(r"Cmd:terminate_client \d+ (\d+)", (machine.home / "control.log").read_text())
    ]


@pytest.fixture
def faulted(simulated, monkeypatch):
    """Gives a daemon whose server is at fault, and the one client that keeps it so."""
    simulated.enter(monkeypatch)
    daemon = simulated.start()
    client = another_client(simulated, daemon["pipe_directory"])
    os.kill(daemon["server_pid"], signal.SIGUSR1)
    wait_until(lambda: "faulted" in simulated.mpstrain("mps", "status", code=None).stdout, "the fault", 30)
    return daemon, client


def test_no_command_calls_a_faulted_server_healthy_and_start_replaces_it(simulated, faulted):
    daemon, client = faulted
    simulated.mpstrain("mps", "ready", f"--pipe-dir={daemon['pipe_directory']}", code=1)
    simulated.mpstrain("mps", "status", code=1)
    assert f"End the processes [{client.pid}]" in simulated.mpstrain("mps", "doctor", code=1).stdout
    after = simulated.start()
    assert simulated.probe(code=0)["server_pid"] == after["server_pid"] != daemon["server_pid"]


def test_the_probe_waits_for_a_server_that_is_not_ready(simulated, faulted):
    daemon, client = faulted
    probe = simulated.started("probe", "--json", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert "starting or recovering" in probe.stderr.readline()
    client.kill()
    found = json.loads(probe.communicate()[0])
    assert (probe.returncode, found["validated"], found["server_pid"]) == (0, True, daemon["server_pid"])


def test_the_probe_does_not_wait_for_ever(simulated, faulted):
    script = "from mpstrain.mps import probe; probe._NOT_READY_S = 1; from mpstrain.__main__ import main; main()"
    found = simulated.probe(program=(*PYTHON, script))
    assert (found["reason"], found["checks"]["context"]) == ("ServerUnavailable", "failed")
    assert "no new client in 1 s: cuInit gave CUDA error 807" in found["message"]


def test_a_sidecar_lets_its_server_recover_and_ends_if_it_does_not(simulated, monkeypatch):
    simulated.enter(monkeypatch)
    monkeypatch.setattr(supervisor, "_STATUS_S", 0)
    monkeypatch.setattr(supervisor, "_RECOVER_S", 0)
    with supervisor.Supervisor(Gpu(canonical_uuid(GPUS[0]), "absent"), simulated.pipes, simulated.home) as sidecar:
        sidecar.wait_for_daemon()
        sidecar.start_server()

        def fault():
            client = another_client(simulated, simulated.pipes)
            os.kill(sidecar.server, signal.SIGUSR1)
            wait_until(lambda: sidecar.control.has_faulted(sidecar.server), "the fault", 30)
            sidecar.check()
            return client

        fault().kill()
        wait_until(lambda: supervisor.ready_server(simulated.pipes), "the recovery", 30)
        sidecar.check()
        stuck = fault()
        with pytest.raises(MpstrainError, match=rf"ServerUnavailable: .*did not recover .*\[{stuck.pid}\]"):
            sidecar.check()


@pytest.mark.slow
def test_a_fault_stops_the_run_and_it_resumes_once_the_server_has_recovered(gpu, tmp_path):
    server = gpu.start()["server_pid"]
    settings = MPS | {"algo.max_iterations": 10**6, "algo.save_interval": 0}
    trainer = gpu.started(*training(tmp_path, settings), stderr=subprocess.DEVNULL)
    wait_until(lambda: list(tmp_path.glob("events.*")), "training")
    os.kill(server, signal.SIGUSR1)
    assert trainer.wait(60) == 1
    lost = summary(tmp_path)
    assert (lost["error"]["reason"], "GPU fault" in lost["error"]["message"]) == ("MpsLost", True)
    gpu.mpstrain(*training(tmp_path, settings | {"algo.max_iterations": lost["completed_iterations"] + 2}))
    found = summary(tmp_path)
    assert (found["resumed_from_iteration"], is_clean(tmp_path)) == (lost["completed_iterations"], True)
    assert found["runtime_manifest"]["cuda_process_sharing"]["server_pid"] == server


STUCK_LEARNER = """
import time
from mpstrain.__main__ import main
from mpstrain.training import stopping

def train(self):
    time.sleep(1000 if self.iteration == 4 else 0)

def start(self, start=stopping.Watchdog.start):
    # The probe must come before torch's import.
    from mpstrain.training.learner import Learner
    Learner.train = train
    start(self)

stopping.Watchdog.start = start
main()
"""


@pytest.mark.slow
def test_a_stuck_learner_takes_both_processes_off_the_server_before_it_exits(gpu, tmp_path):
    gpu.bare_daemon()
    words = training(tmp_path, MPS | {"training.stall_timeout_s": 3})
    gpu.mpstrain(*words, program=(*PYTHON, STUCK_LEARNER), env=gpu.explicit, code=1)
    found = summary(tmp_path)
    sharing = found["runtime_manifest"]["cuda_process_sharing"]
    assert "the learner made no progress" in found["error"]["message"]
    assert evicted(gpu) == [sharing["collector_pid"], sharing["learner_pid"]]


@pytest.mark.slow
def test_a_busy_collector_takes_itself_off_the_server_when_its_learner_is_killed(gpu, tmp_path):
    gpu.bare_daemon()
    (tmp_path / "own.py").write_text(
        "import os, time\ndef task(context):\n    open('pid', 'w').write(str(os.getpid()))\n    time.sleep(1000)\n"
    )
    words = training(tmp_path / "run", MPS, task="own:task")
    trainer = gpu.started(*words, env=gpu.explicit, cwd=tmp_path, stderr=subprocess.DEVNULL)
    wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text(), "the collector to be busy")
    collector = int((tmp_path / "pid").read_text())
    trainer.kill()
    wait_until(lambda: has_ended(collector), "the collector to end")
    assert evicted(gpu) == [collector]


def test_an_eviction_that_hangs_is_given_up(simulated, monkeypatch):
    server, asked, released = simulated.start()["server_pid"], [], threading.Event()

    class StandInThatHangs(Control):
        def clients(self, server):
            released.wait(60)
            asked.append(server)
            return []

    monkeypatch.setattr(watch, "_EVICT_S", 0.1)
    watch.DaemonWatch(discovery.Daemon(StandInThatHangs(simulated.pipes), "", {}), server).evict(7)
    assert not asked
    released.set()
    wait_until(lambda: asked, "the call that was left behind")
