import json
import os
import pty
import socket
import subprocess
import urllib.error
import urllib.request

import numpy as np
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mpstrain.replay.layout import RowLayout
from mpstrain.run import snapshot
from tests.programs import is_clean, last_report, mpstrain, started, summary, training
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import wait_until
from tests.training.toy_tasks import Counter

COUNTER = "tests.training.toy_tasks:Counter"
ENDLESS = {"algo.max_iterations": 10**6}


@pytest.mark.slow
def test_pendulum_learns_with_no_other_argument(tmp_path):
    done = mpstrain("train", "--task", "pendulum", cwd=tmp_path)
    (run,) = (tmp_path / "runs").iterdir()
    assert json.loads(mpstrain("play", run, "--episodes", 20, "--json").stdout)["mean_return"] > -200
    assert summary(run)["evaluation"]["mean_return"] > -200
    assert is_clean(run)
    assert (run / "policy.onnx").exists()
    assert "iteration 1000/1000" in done.stderr
    assert "\x1b" not in done.stderr
    timings = json.loads(mpstrain("metrics", run, "--last", 100, "--json").stdout)
    assert timings["iterations"] == 100
    assert timings["steps_per_s"] * timings["iteration_ms"] == pytest.approx(32_000, rel=1e-3)
    logged = EventAccumulator(str(run)).Reload()
    assert {"episode/return", "learner/critic", "time/learner_wait_ms", "replay/ingress_occupancy"} <= {
        *logged.Tags()["scalars"]
    }
    best = max(point.value for point in logged.Scalars("episode/return"))
    assert snapshot.load(run / "candidates/peak.safetensors").header.mean_return == pytest.approx(best)
    assert snapshot.find(run, best=True).header.iteration == summary(run)["best_iteration"]


@pytest.mark.slow
def test_the_example_of_an_own_task_learns_from_its_resource(tmp_path):
    mpstrain(
        "train",
        "-f",
        "../reach.yaml",
        f"training.log_dir={tmp_path}",
        "training.export_onnx=no",
        cwd=REPOSITORY / "docs/examples/reach",
    )
    assert summary(tmp_path)["evaluation"]["mean_length"] < 15


def test_replay_has_the_terminal_observation_and_the_actor_the_reset_one(tmp_path):
    mpstrain(*training(tmp_path, {"algo.max_iterations": 3, "training.env_steps_per_sync": 2}, COUNTER))
    layout, (file,) = RowLayout(Counter.spec), tmp_path.glob("checkpoints/*/replay.bin")
    steps = torch.from_numpy(np.fromfile(file, np.float32)).view(6, 4, layout.width)
    for world, discount_at_the_end in enumerate([0, 0.5, 0]):
        batch = layout.unpack(steps[:, world], 0.5)
        assert batch.obs[:, 0].tolist() == (-batch.critic_obs[:, 0]).tolist() == [0, 1, 2] * 2
        assert batch.next_obs[:, 0].tolist() == [1, 2, 3] * 2
        assert batch.discount.tolist() == [0.5, 0.5, discount_at_the_end] * 2
    assert summary(tmp_path)["final_mean_reward"] == 3


def test_one_nan_is_dropped_counted_and_dumped_and_its_world_is_reset(tmp_path):
    mpstrain(*training(tmp_path, {"env.nan_at": 5}, COUNTER, "warpsac"))
    dump = np.load(tmp_path / "nan_dump.npz")
    assert summary(tmp_path)["dropped_transitions"] == 1
    assert (dump["world"].tolist(), dump["observation"].tolist()) == ([0], [[1, -1]])
    assert is_clean(tmp_path)


@pytest.mark.parametrize(
    ("task", "settings", "code", "reason", "said"),
    [
        (COUNTER, {"env.die_at": 5}, 1, "CollectorDied", "killed by SIGKILL"),
        ("tests.training.toy_tasks:broken", {}, 1, "CollectorFailed", 'raise KeyError("no such mesh")'),
        (COUNTER, {"env.nan_at": 5, "env.nan_worlds": 150, "algo.num_envs": 200}, 1, "NonFinite", "max_fraction"),
        (COUNTER, {"env.nan_at": 2, "training.nan_guard.enabled": "false"}, 1, "NonFinite", "no checkpoint holds them"),
        (
            "pendulum",
            {"algo.replay_buffer_n": 10**9, "algo.max_iterations": 10**9, "algo.num_envs": 100},
            2,
            "InsufficientMemory",
            "needs at least 4,000,134,",
        ),
    ],
)
def test_a_fault_is_named_and_never_called_completed(tmp_path, task, settings, code, reason, said):
    done = mpstrain(*training(tmp_path, settings, task), code=code)
    found = summary(tmp_path)
    assert (found["status"], found["error"]["reason"]) == ("failed", reason)
    assert said in found["error"]["message"]
    assert said in done.stderr
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.slow
def test_a_stuck_collector_trips_the_deadline_and_a_slow_start_does_not(tmp_path):
    slow = {"training.stall_timeout_s": 2, "env.build_s": 3, "env.first_step_s": 3, "env.hang_at": 9}
    mpstrain(*training(tmp_path, slow, COUNTER), code=1)
    found = summary(tmp_path)
    assert (found["error"]["reason"], found["completed_iterations"]) == ("StallDeadline", 8)
    assert found["runtime_manifest"]["replay_ingress"]["early_returns"] == 1


def test_a_failed_evaluation_fails_the_run_and_costs_neither_the_training_nor_the_export(tmp_path):
    asked = {"training.no_play": "false", "training.export_onnx": "true"}
    mpstrain(*training(tmp_path, asked, "tests.training.toy_tasks:TrainsOnly"), code=1)
    assert "not for playing" in summary(tmp_path)["error"]["message"]
    assert json.loads((tmp_path / "policy.json").read_text())["iteration"] == 25


def test_a_summary_that_cannot_be_written_fails_the_run(tmp_path):
    (tmp_path / ".run_summary.json.partial").mkdir()
    assert "StorageFailed: could not write" in mpstrain(*training(tmp_path), code=1).stderr


def test_a_live_run_reports_refuses_a_second_writer_and_leaves_nothing_when_killed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    report, shared_before = tmp_path / "report", set(os.listdir("/dev/shm"))  # noqa: PTH208
    terminal, its_end = pty.openpty()
    words = [*training(tmp_path / "run", ENDLESS), f"--report-port={port}", f"--report-file={report}", "--report-id=me"]
    with started(*words, stderr=its_end, env={"TERM": "xterm", "MPSTRAIN_REPORT_TOKEN": "t"}) as trainer:
        wait_until(
            lambda: last_report(report).get("progress", {}).get("iteration"),
            "progress",
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        asked = urllib.request.Request(f"http://127.0.0.1:{port}/report", headers={"Authorization": "Bearer t"})
        assert json.load(direct.open(asked))["id"] == "me"
        assert direct.open(f"http://127.0.0.1:{port}/readyz").read() == b"running"
        for path in ("report", "metrics", "report?token=other"):
            with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
                direct.open(f"http://127.0.0.1:{port}/{path}")
            refusal.value.close()
        assert b"\nmpstrain_env_steps " in direct.open(f"http://127.0.0.1:{port}/metrics?token=t").read()
        assert "RunDirectoryBusy" in mpstrain(*training(tmp_path / "run", ENDLESS), code=1).stderr
        assert "━" in os.read(terminal, 2**16).decode(errors="ignore")
        (collector,) = psutil.Process(trainer.pid).children()
        trainer.kill()
        wait_until(lambda: not collector.is_running() or collector.status() == "zombie", "the collector to go", 10)
    assert json.loads(report.read_text())["state"] == "running"
    assert set(os.listdir("/dev/shm")) <= shared_before  # noqa: PTH208
    assert not (tmp_path / "run/run_summary.json").exists()


@pytest.mark.slow
def test_wandb_keeps_one_run_id_across_a_resume(tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": tmp_path}
    for iterations in (5, 10):
        mpstrain(
            *training(tmp_path / "run", {"training.logger": "wandb", "algo.max_iterations": iterations}),
            env=offline,
            stdin=subprocess.DEVNULL,
        )
    files = list(tmp_path.glob("run/wandb/offline-run-*/run-*.wandb"))
    identity = json.loads((tmp_path / "run/run_config.json").read_text())["run_id"]
    assert [file.name for file in files] == [f"run-{identity}.wandb"] * 2
    assert all(b"learner/critic" in file.read_bytes() for file in files)
