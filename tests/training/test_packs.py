"""Several members side by side on a workstation, as real processes."""

import json
import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from mpstrain.api.packs import unfold
from mpstrain.api.report import Report
from mpstrain.cuda.nvml import display_uuid
from mpstrain.run import layout, records
from tests.programs import has_ended, mpstrain, started, summary, training
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import wait_until
from tests.testbed.node.layout import GPUS

pytestmark = pytest.mark.slow

# It is the pendulum, but it dawdles from its tenth step on while a file says so, and can be told to raise.
TASK = """
import os, time
from mpstrain.tasks.pendulum import Pendulum

def task(context, raises=False):
    class Task(Pendulum):
        def step(self, action):
            if raises:
                raise ValueError("as asked")
            if self.state["clock"] > 10 and os.path.exists("dawdle"):
                time.sleep(0.3)
            return super().step(action)
    return Task(context)
"""
# The member with the highest return has the worst score.
SCORED = """
from dataclasses import replace
from tests.training.toy_tasks import Counter

def task(context, miss=0):
    class Task(Counter):
        spec = replace(Counter.spec, score={"miss": -1})

        def step(self, action):
            step = super().step(action)
            return replace(step, reward=miss * step.reward, metrics={"task/miss": miss * step.reward})
    return Task(context)
"""
SETTINGS = {"algo.max_iterations": 150, "algo.save_interval": 5, "training.threads": 1}


def members(report):
    found = records.read_if_sound(Report, report)
    return {member.name: member.report for member in unfold(found)} if found else {}


def all_are_training(report):
    found = members(report).values()
    return found and all(member.last_checkpoint and member.state == "running" for member in found)


@pytest.fixture(scope="module")
def hashes_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    (folder / "own.py").write_text(TASK)
    for seed in (1, 2):
        mpstrain(*training(folder / f"seed-{seed}", SETTINGS | {"algo.seed": seed}, task="own:task"), cwd=folder)
    return {run.name: summary(run)["policy_sha256"] for run in folder.glob("seed-*")}


@pytest.fixture
def project(tmp_path):
    (tmp_path / "own.py").write_text(TASK)
    return tmp_path


def test_each_member_learns_what_it_would_alone_across_a_stop_and_the_kill_of_one(project, hashes_alone):
    pack, report, options = project / "pack", project / "report", {"cwd": project, "stderr": subprocess.PIPE}
    words = *training(pack, SETTINGS, task="own:task"), "--sweep=seed=1,2", f"--report-file={report}"
    (project / "dawdle").touch()
    with started(*words, **options) as stopped:
        wait_until(lambda: all_are_training(report), "both to train", 300)
        stopped.terminate()
        assert f"--resume {pack}" in stopped.communicate()[1]
    assert (stopped.returncode, {summary(pack / name)["status"] for name in hashes_alone}) == (143, {"interrupted"})

    report.unlink()
    with started(*words, **options) as wounded:
        wait_until(lambda: all_are_training(report), "both to train again", 300)
        max(psutil.Process(wounded.pid).children(), key=lambda child: (child.create_time(), child.pid)).kill()
        (project / "dawdle").unlink()
        said = wounded.communicate()[1]
    assert (wounded.returncode, "member seed-2: its process was killed by SIGKILL" in said) == (1, True)
    finished = {path: path.stat().st_mtime_ns for path in (pack / "seed-1").rglob("*")}

    assert "seed-1  completed earlier" in mpstrain("train", "--resume", pack, cwd=project).stderr
    assert {path: path.stat().st_mtime_ns for path in (pack / "seed-1").rglob("*")} == finished
    assert {name: summary(pack / name)["policy_sha256"] for name in hashes_alone} == hashes_alone
    assert summary(pack / "seed-2")["resumed_from_iteration"] > 0


def test_a_members_own_fault_costs_the_others_nothing_and_a_retry_keeps_what_is_finished(project):
    pack, again = project / "pack", project / "again"
    done = mpstrain(*training(pack, task="own:task"), "--sweep=env.raises=yes,no", "--parallel=1", cwd=project, code=1)
    assert "CollectorFailed: member raises-yes: " in done.stderr
    assert "[raises-no] completed 25 iterations" in done.stderr
    assert "member raises-yes" in (pack / "mpstrain.log").read_text()

    finished = json.loads((pack / "members.json").read_text())["members"][1]
    finished["overrides"]["training.init_from"] = str(pack / "raises-no")
    mpstrain("train", f"--member={json.dumps(finished)}", f"training.log_dir={again}", cwd=project)
    assert summary(again / "raises-no") == summary(pack / "raises-no")


def test_members_that_fit_one_by_one_but_not_together_are_refused_before_any_trains(tmp_path):
    # A step of four pendulums has 160 bytes or so, and a ring is not touched before it is filled.
    steps = int(0.6 * psutil.virtual_memory().available / 160)
    large = {"algo.replay_buffer_n": steps, "algo.max_iterations": steps}
    said = mpstrain(*training(tmp_path, large), "--sweep=seed=1,2", code=2).stderr.splitlines()[-1]
    assert said.startswith("InsufficientMemory: 2 members need at least")
    assert "1 of them would fit" in said
    assert {summary(run)["completed_iterations"] for run in tmp_path.glob("seed-*")} == {0}


def test_a_pack_of_format_2_resumes_even_if_no_member_had_started(tmp_path):
    pack = shutil.copytree(REPOSITORY / "tests/formats/2/pack", tmp_path / "pack")
    mpstrain("train", "--resume", pack)
    assert [summary(pack / name)["completed_iterations"] for name in ("seed-1", "seed-2")] == [10, 10]


def test_members_do_not_outlive_a_pack_that_is_killed(project):
    report = project / "report"
    (project / "dawdle").touch()
    words = *training(project / "pack", SETTINGS, task="own:task"), "--sweep=seed=1", f"--report-file={report}"
    with started(*words, cwd=project) as pack:
        wait_until(lambda: all_are_training(report), "training", 300)
        below = [process.pid for process in psutil.Process(pack.pid).children(recursive=True)]
        pack.kill()
    wait_until(lambda: all(map(has_ended, below)), "the member to end")
    assert summary(project / "pack/seed-1")["status"] == "interrupted"


# SIGUSR1 puts the stand-in server at fault.
@pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGUSR1], ids=["killed", "faulted"])
def test_a_lost_server_stops_every_member_with_a_checkpoint_and_starts_no_other(gpu, tmp_path, mishap):
    gpu.start()
    report, pack = tmp_path / "report", tmp_path / "pack"
    settings = {
        "algo.max_iterations": 10**6,
        "algo.algo_params.use_compile": False,
        "training.cuda_process_sharing": "mps",
    }
    words = *training(pack, settings), "--sweep=seed=1,2,3", "--parallel=2", f"--report-file={report}"
    trainer = gpu.started(*words, stderr=subprocess.PIPE)
    wait_until(lambda: sum(bool(member.progress) for member in members(report).values()) == 2, "training", 400)
    (server,) = {members(report)[name].cuda_process_sharing.server_pid for name in ("seed-1", "seed-2")}
    os.kill(server, mishap)
    assert "seed-3  not started" in trainer.communicate()[1]
    assert (trainer.returncode, records.read(Report, report).error.reason) == (1, "MpsLost")
    assert all(layout.checkpoints(pack / name) for name in ("seed-1", "seed-2"))


def test_a_sweep_that_is_stopped_in_its_first_member_goes_on_from_anywhere_with_the_code_that_it_began_with(
    project, hashes_alone, tmp_path_factory
):
    report, elsewhere = project / "report", tmp_path_factory.mktemp("elsewhere")
    (project / "dawdle").touch()
    words = *training("pack", SETTINGS, task="own:task"), "--sweep=seed=1,2", "--parallel=1", f"--report-file={report}"
    with started(*words, cwd=project):
        wait_until(lambda: layout.checkpoints(project / "pack/seed-1"), "a checkpoint", 300)
    assert not (project / "pack/seed-2").exists()
    (project / "dawdle").unlink()
    (project / "own.py").write_text(TASK.replace("if raises:", "if True:"))
    said = mpstrain("train", "--resume", project / "pack", cwd=elsewhere).stderr
    assert {name: summary(project / "pack" / name)["policy_sha256"] for name in hashes_alone} == hashes_alone
    assert f"[seed-2] warning: the run uses its own copy of {project / 'own.py'}" in said


def test_a_sweep_ends_with_its_members_by_the_tasks_measure_and_the_report_agrees(tmp_path):
    (tmp_path / "own.py").write_text(SCORED)
    words = *training("pack", {"training.no_play": None}, task="own:task"), "--sweep=env.miss=2,1,3"
    table = mpstrain(*words, cwd=tmp_path).stderr.splitlines()[-5:-1]
    assert [line.split() for line in table] == [
        ["member", "result", "score", "miss", "return"],
        *([f"miss-{n}", "completed", f"-{n}", f"{n}", f"{3 * n}"] for n in (1, 2, 3)),
    ]
    shutil.move(tmp_path / "pack/miss-1", tmp_path / "pack/z")
    mpstrain("report", tmp_path / "pack")
    results = (tmp_path / "pack/report.html").read_text().partition('id="final-results"')[2]
    assert re.findall(r"env.miss=(\d)", results)[:3] == ["1", "2", "3"]


def test_members_spread_over_two_gpus_are_each_proven_under_their_own_gpus_daemon(gpu, tmp_path):
    words = *training(tmp_path, {"algo.algo_params.use_compile": False}), "--sweep=seed=1,2,3", "--gpus=all"
    daemons = [gpu.start(f"--gpu={GPUS[0]}")]
    assert f"no MPS daemon is running for {GPUS[1]}" in gpu.mpstrain(*words, code=3).stderr
    assert not list(tmp_path.iterdir())
    daemons.append(gpu.start(f"--gpu={GPUS[1]}"))

    def places():
        found = (summary(run)["runtime_manifest"]["cuda_process_sharing"] for run in sorted(tmp_path.glob("seed-*")))
        return [(own["validated"], display_uuid(own["collector_gpu_uuid"]), own["control_pipe"]) for own in found]

    expected = [(True, GPUS[n], f"{daemons[n]['pipe_directory']}/control") for n in (0, 1, 0)]
    # A shell that has chosen one daemon must not send every member there.
    gpu.mpstrain(*words, env={"CUDA_MPS_PIPE_DIRECTORY": daemons[0]["pipe_directory"]})
    assert places() == expected
    gpu.mpstrain("train", "--resume", tmp_path, "algo.max_iterations=27")
    assert (places(), summary(tmp_path / "seed-2")["completed_iterations"]) == (expected, 27)
