import json
import os
import shutil
import subprocess

import pytest

from mpstrain.cuda.nvml import canonical_uuid
from mpstrain.mps import discovery
from tests.programs import is_clean, summary, training
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import wait_until
from tests.testbed.node.layout import GPUS

MPS = {"training.cuda_process_sharing": "mps"}


def test_after_start_the_trainer_finds_its_daemon_with_no_variable(simulated):
    deep = simulated.home / ("long" * 30)
    deep.mkdir()
    simulated.env["TMPDIR"] = deep
    assert "mpstrain mps start" in simulated.mpstrain("mps", "doctor", code=1).stdout
    first, second = simulated.start(), simulated.start("--gpu=1")
    assert simulated.start()["pid"] == first["pid"]
    assert simulated.probe(code=0)["server_pid"] == first["server_pid"]
    assert simulated.probe(None, "training.device=cuda:1", code=0)["server_pid"] == second["server_pid"]
    checks = json.loads(simulated.mpstrain("mps", "doctor", "--json", code=None).stdout)["checks"]
    assert {check["result"] for check in checks if check["check"] != "torch"} == {"passed"}
    assert "Choose with --name" in simulated.mpstrain("mps", "stop", code=1).stderr
    simulated.mpstrain("mps", "stop", "--name", first["name"])
    assert [d["name"] for d in json.loads(simulated.mpstrain("mps", "status", "--json").stdout)["daemons"]] == [
        second["name"]
    ]
    refusal = simulated.probe()
    assert refusal["reason"] == "NoLiveDaemon"
    assert all(gpu in refusal["message"] for gpu in GPUS)


def test_several_daemons_are_refused_and_an_explicit_directory_wins(simulated):
    simulated.start()
    other = simulated.start("--name=other")
    assert simulated.probe()["reason"] == "AmbiguousDaemon"
    chosen = json.loads(simulated.mpstrain("mps", "env", "--name=other", "--json").stdout)
    assert simulated.probe(chosen, code=0)["server_pid"] == other["server_pid"]
    assert simulated.probe(simulated.explicit)["reason"] == "ControlPipeMissing"


@pytest.mark.parametrize(
    ("changes", "reason", "said"),
    [
        ({"uid": 12345}, "DaemonOwnerMismatch", "by uid 12345"),
        ({"host": "elsewhere"}, "DaemonOwnerMismatch", "on elsewhere"),
        ({"start_time": "another boot/1"}, "NoLiveDaemon", "is now another process's"),
        ({"pid": 2**22 + 1}, "NoLiveDaemon", "has ended; its log"),
        ({"version": 2}, "NoLiveDaemon", "Start one with"),
        ({}, "ControlPipeMissing", "does not exist"),
    ],
)
def test_a_record_of_format_1_counts_only_while_it_is_this_users_live_process(simulated, changes, reason, said):
    record = json.loads((REPOSITORY / "tests/formats/1/daemon.json").read_text())
    own = {
        "uid": os.getuid(),
        "host": os.uname().nodename,
        "pid": os.getpid(),
        "start_time": discovery.start_time(os.getpid()),
    }
    folder = simulated.home / "state/mpstrain/daemons"
    folder.mkdir(parents=True)
    (folder / "one.json").write_text(json.dumps(record | own | {"pipe_directory": str(simulated.pipes)} | changes))
    found = simulated.probe()
    assert found["reason"] == reason
    assert said in found["message"]


def test_start_gives_the_real_servers_cause_and_leaves_no_daemon(real):
    assert "no CUDA-capable device" in real.mpstrain("mps", "start", code=1).stderr
    real.mpstrain("mps", "status", code=1)
    assert not list(real.home.glob("mpstrain-*"))


def test_a_passed_probe_and_clean_replay_are_both_in_the_manifest(gpu, tmp_path):
    server = gpu.start()["server_pid"]
    gpu.mpstrain(*training(tmp_path, MPS))
    sharing = summary(tmp_path)["runtime_manifest"]["cuda_process_sharing"]
    assert (sharing["validated"], sharing["server_pid"], sharing["learner_gpu_uuid"]) == (
        True,
        server,
        canonical_uuid(GPUS[0]),
    )
    assert is_clean(tmp_path)


def test_torch_must_run_a_kernel_before_training_counts_as_under_mps(simulated, tmp_path):
    simulated.start()
    simulated.mpstrain(*training(tmp_path, MPS), code=3)
    assert "cannot run a kernel on cuda:0" in summary(tmp_path)["error"]["message"]


@pytest.mark.parametrize("mishap", ["the server is killed", "the daemon is replaced"])
def test_losing_mps_stops_the_run_with_a_checkpoint(gpu, tmp_path, mishap):
    daemon = gpu.start()
    words = training(tmp_path, MPS | {"algo.max_iterations": 10**6, "algo.save_interval": 0})
    trainer = gpu.started(*words, stderr=subprocess.DEVNULL)
    wait_until(lambda: list(tmp_path.glob("events.*")), "training")
    assert "add --force" in gpu.mpstrain("mps", "stop", code=2).stderr
    if mishap == "the server is killed":
        os.kill(daemon["server_pid"], 9)
    else:
        gpu.bare_daemon()
        shutil.move(gpu.pipes / "control", f"{daemon['pipe_directory']}/control")
    assert trainer.wait(60) == 1
    found = summary(tmp_path)
    assert (found["status"], found["error"]["reason"]) == ("failed", "MpsLost")
    assert (tmp_path / f"checkpoints/iteration-{found['completed_iterations']:09d}/manifest.json").exists()
    assert is_clean(tmp_path)
