import hashlib
import json
import random
import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest
import torch

from mpstrain.run import snapshot
from tests.cluster.lab import tiny
from tests.programs import mpstrain, summary
from tests.testbed.commands import wait_until
from tests.testbed.demo import EXAMPLES

pytestmark = pytest.mark.cluster

HELPERS = ("pods,jobs", "-l", "mpstrain.dev/helper")


@pytest.fixture
def project(tmp_path):
    folder = shutil.copytree(EXAMPLES / "reach", tmp_path / "project")
    (folder / "mesh.stl").write_bytes(random.Random(0).randbytes(30_000_000))
    (folder / ".netrc").write_text("a secret")
    (folder / "notes.log").write_text("ignored")
    (folder / ".gitignore").write_text("*.log\n")
    return "submit", "-f", EXAMPLES / "reach.yaml", "--code", folder


def test_own_code_in_and_a_deployable_policy_out(lab, project, tmp_path):
    assert "Did you mean env.effort_cost?" in lab.plugin(*project, "env.efort_cost=1", code=2).stderr
    assert not lab.items("cmt,pvc,jobs")

    sweep = json.loads(lab.plugin(*project, "--sweep", "env.effort_cost=0,0.05", "--json").stdout)
    assert lab.plugin("watch", "-l", sweep["selector"]).stdout.count("400/400  Succeeded  evaluation") == 2
    first = lab.get("cmt", sweep["names"][0])
    shipped = lab.cluster.results(first).parent / "code" / first["spec"]["code"]["sha256"]
    assert {path.name for path in shipped.iterdir()} - {"__pycache__"} == {"mesh.stl", "reach_task.py"}
    assert (
        hashlib.md5((shipped / "mesh.stl").read_bytes()).digest()
        == hashlib.md5((project[-1] / "mesh.stl").read_bytes()).digest()
    )

    lab.kubectl("delete", "cmt", sweep["names"][1])
    lab.plugin("fetch", "-l", sweep["selector"], "-o", tmp_path / "runs")
    runs = sorted((tmp_path / "runs").iterdir())
    assert len(runs) == 2
    assert not list(tmp_path.glob("runs/**/replay.bin"))
    assert summary(runs[0])["evaluation"]["mean_return"] == first["status"]["evaluation"]["meanReturn"]
    mpstrain("report", *runs, "-o", tmp_path / "report.html")
    assert "env.effort_cost" in (tmp_path / "report.html").read_text()

    # Its one update is too small to change a weight.
    barely = "iterations=2", "algo.learning_starts=1", "algo.algo_params.learning_rate=1e-30", "training.export_onnx=no"
    tuned = lab.plugin(*project, "--from", sweep["names"][0], *barely).stdout.strip()
    lab.plugin("watch", tuned)
    taken, source = (snapshot.find(lab.cluster.results(run)).policy() for run in (lab.get("cmt", tuned), first))
    torch.testing.assert_close(list(taken.parameters()), list(source.parameters()))

    policy = onnxruntime.InferenceSession(runs[0] / "policy.onnx")
    (actions,) = policy.run(None, {"observation": np.float32([[0.8, -0.8], [-0.8, 0.8]])})
    assert np.sign(actions).tolist() == [[-1, 1], [1, -1]], "it heads for the origin"
    assert not lab.items(*HELPERS)


BUGGY = """
import torch
from dataclasses import replace
from mpstrain.tasks.pendulum import Pendulum

class Task(Pendulum):
    steps = 0

    def step(self, action):
        self.steps += 1
        step = super().step(action)
        step.reward[0] = torch.nan if self.steps == 5 else 0
        return replace(step, metrics={"task/effort": BUG})
"""


def test_a_retry_with_mended_code_makes_its_sweep_a_success_and_shows_warnings_and_measures(lab, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/mine.py").write_text(BUGGY)
    document = tiny("walk", {"training.no_play": "false"}, task="mine:Task", backoffLimit=0)
    (tmp_path / "run.json").write_text(json.dumps(document))
    done = lab.plugin("submit", "-f", tmp_path / "run.json", "--code", tmp_path / "code", "--json")
    assert "shipping: mine.py" in done.stderr
    sweep = "-l", json.loads(done.stdout)["selector"]
    assert "failed. CollectorFailed" in lab.plugin("watch", *sweep, code=1).stderr

    (tmp_path / "code/mine.py").write_text(BUGGY.replace("BUG", "torch.full((len(action),), 2.0)"))
    retry = lab.plugin("retry", *sweep, "--code", tmp_path / "code").stdout.strip()
    lab.plugin("watch", *sweep)
    status = lab.get("cmt", retry)["status"]
    assert (status["measures"], ["gave NaN" in text for text in status["warnings"]]) == ({"effort": 2}, [True])
    wait_until(lambda: "TrainerWarned" in {event["reason"] for event in lab.items("events")}, "its event", 30)


def test_an_interrupted_upload_or_fetch_leaves_nothing_and_a_live_run_can_be_fetched(lab, project, tmp_path):
    def interrupt(*words):
        command = ["kubectl", "mpstrain", *map(str, words), "-n", lab.namespace]
        with subprocess.Popen(command, env=lab.cluster.environment) as process:
            wait_until(lambda: lab.items("pods", *HELPERS[1:]), "the helper pod", interval=0.02)
            process.terminate()
        assert process.returncode == 143
        assert not lab.items(*HELPERS)

    interrupt(*project)
    wait_until(lambda: not lab.items("cmt,pvc"), "the run and its claim to go")
    lab.apply(tiny("live", {"algo.save_interval": 20}, iterations=10**6))
    lab.until("live", lambda status: status.get("output", {}).get("lastCheckpoint"))
    interrupt("fetch", "live", "-o", tmp_path / "runs")
    assert not list((tmp_path / "runs").iterdir())
    lab.plugin("fetch", "live", "--replay", "-o", tmp_path / "runs")
    whole = {frozenset(path.name for path in folder.iterdir()) for folder in tmp_path.glob("runs/*/checkpoints/*")}
    assert whole == {frozenset({"manifest.json", "policy.safetensors", "replay.bin", "state.safetensors"})}
    lab.patch("live", activeDeadlineSeconds=1)
    assert "DeadlineExceeded" in lab.plugin("watch", "live", code=1).stderr
