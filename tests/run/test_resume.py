import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch

from mpstrain.api.errors import InputError
from mpstrain.config.request import Request
from mpstrain.run import checkpoints, layout, records, scalars, snapshot
from tests.configs import resolved
from tests.programs import TINY, is_clean, last_report, mpstrain, started, summary, training
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import wait_until

FORMAT_1 = REPOSITORY / "tests/formats/1"


def newest(run):
    return max((int(path.name[-9:]) for path in layout.checkpoints(run)), default=0)


@pytest.mark.slow
def test_a_run_stopped_five_times_ends_as_one_never_stopped_with_either_pipeline(tmp_path):
    # WarpSAC has the most state: batch norms, a reward scale, held noise, a schedule, n-step chains.
    settings = {"algo.max_iterations": 450, "algo.save_interval": 7, "training.env_steps_per_sync": 2}
    whole, cut, dice = tmp_path / "whole", tmp_path / "cut", random.Random(0)
    mpstrain(*training(whole, settings, algo="warpsac"))
    words = training(cut, settings | {"training.replay_pipeline": "gpu_resident"}, algo="warpsac")
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        before = newest(cut)
        with started(*words, stderr=subprocess.DEVNULL) as trainer:
            wait_until(lambda before=before: newest(cut) > before, "a checkpoint", interval=0.01)
            time.sleep(dice.uniform(0, 0.15))
            trainer.send_signal(number)
            assert trainer.wait() == (-9 if number == signal.SIGKILL else 128 + number)
        if number != signal.SIGKILL:
            assert (summary(cut)["status"], summary(cut)["completed_iterations"]) == ("interrupted", newest(cut))
            assert is_clean(cut)
    mpstrain(*words)
    assert 0 < summary(cut)["resumed_from_iteration"] < 450
    for name in ("policy_sha256", "final_mean_reward", "total_env_steps"):
        assert summary(cut)[name] == summary(whole)[name]
    assert [path.name for path in layout.checkpoints(cut)] == ["iteration-000000450", "iteration-000000448"]


@pytest.mark.slow
def test_a_stop_whose_grace_period_cannot_hold_the_replay_keeps_the_networks_and_refills(tmp_path):
    # The replay takes this disk over ten seconds, and the rest a fraction of one.
    settings = {"algo.num_envs": 2000, "algo.replay_buffer_n": 200, "algo.save_interval": 0, "algo.learning_starts": 5}
    slow_disk, report = (sys.executable, "-m", "tests.training.slow_disk", 10**6), tmp_path / "report"
    words = training(tmp_path, settings | {"algo.max_iterations": 10**6})
    with started(*words, f"--report-file={report}", program=slow_disk, stderr=subprocess.DEVNULL) as trainer:
        wait_until(lambda: last_report(report).get("progress", {}).get("iteration", 0) > 200, "a full ring")
        trainer.terminate()
        wait_until(lambda: "last_checkpoint" in last_report(report), "the networks", interval=0.01)
        trainer.kill()
    stopped = newest(tmp_path)

    def go_on_for(iterations):
        mpstrain(*training(tmp_path, settings | {"algo.max_iterations": stopped + iterations}))
        checkpoint = layout.checkpoints(tmp_path)[0]
        updates = safetensors.torch.load_file(checkpoint / "state.safetensors")["agent/critic_optimizer.step"]
        return summary(tmp_path), updates, (checkpoint / "replay.bin").stat().st_size // (2000 * 10 * 4)

    found, updates, replay_steps = go_on_for(8)
    assert (found["resumed_from_iteration"], found["replay_refilled"]) == (stopped, True)
    assert "refills its replay" in found["warnings"][0]
    assert (updates, replay_steps, found["total_env_steps"]) == (stopped - 5 + 3, 8, (stopped + 8) * 2000)
    assert is_clean(tmp_path)
    found, updates, replay_steps = go_on_for(12)
    assert (found["replay_refilled"], updates, replay_steps) == (True, stopped - 5 + 7, 12)
    clock = found["wall_clock"]
    assert clock["steps_per_second"] == pytest.approx(4 * 2000 / clock["seconds"], rel=0.01)
    assert 0 < clock["start_up_seconds"] + clock["checkpoint_seconds"] <= clock["seconds"]


@pytest.fixture
def stored(tmp_path):
    """A run of the first released format: 20 iterations of FastSAC, with checkpoints at 10 and 20."""
    return shutil.copytree(FORMAT_1 / "run", tmp_path / "run")


def go_on(run, code=0, settings=None, **options):
    given = json.loads((FORMAT_1 / "run/run_config.json").read_text())
    keys = {key: json.dumps(given["values"][key]) for key in given["given"] if key != "training.log_dir"}
    return mpstrain(
        *training(run, keys | {"algo.max_iterations": 30} | (settings or {}), algo="fastsac"), code=code, **options
    )


def test_a_run_of_format_1_opens_whole(stored):
    old = records.read_config(stored)
    assert snapshot.find(stored).header.policy_sha256 == summary(stored)["policy_sha256"]
    assert snapshot.find(stored, best=True).policy()(torch.zeros(1, 3)).shape == (1, 1)
    mpstrain("report", stored)
    go_on(stored)
    state = safetensors.torch.load_file(layout.checkpoints(stored)[0] / "state.safetensors")
    assert (summary(stored)["resumed_from_iteration"], state["agent/critic_optimizer.step"]) == (20, 28)
    assert records.read_config(stored).run_id == old.run_id
    assert list(scalars.read_points(stored)) == list(range(1, 31))


@pytest.mark.slow
@pytest.mark.parametrize(("newest_is_lost", "resumed_from", "refilled"), [(False, 30, True), (True, 20, False)])
def test_a_run_of_format_2_opens_whole(tmp_path, newest_is_lost, resumed_from, refilled):
    """Its replay was refilled after iteration 10. Its checkpoint at 20 has that replay, and the one at 30 has none."""
    run = shutil.copytree(REPOSITORY / "tests/formats/2/run", tmp_path / "run")
    assert snapshot.find(run).header.policy_sha256 == summary(run)["policy_sha256"]
    if newest_is_lost:
        shutil.rmtree(layout.checkpoints(run)[0])
    go_on(run, settings={"algo.max_iterations": 34})
    assert (summary(run)["resumed_from_iteration"], summary(run)["replay_refilled"]) == (resumed_from, True)
    assert scalars.read_points(run)[34]["replay/rows"] == 4 * (4 if refilled else 16)


@pytest.mark.slow
def test_a_run_of_format_3_opens_whole_with_its_own_robot_and_source(tmp_path):
    """The folder that it was trained in is gone, so its source and its model must do."""
    run = shutil.copytree(REPOSITORY / "tests/formats/3/run", tmp_path / "run")
    old, source = json.loads((run / layout.CONFIG).read_text())["values"], {"PYTHONPATH": run / "inputs/source"}
    assert snapshot.find(run).header.policy_sha256 == summary(run)["policy_sha256"]
    mpstrain("train", "--resume", run, "--task=dog:task", "algo.max_iterations=24", env=source)
    assert (summary(run)["resumed_from_iteration"], summary(run)["replay_refilled"]) == (20, False)
    assert list(scalars.read_points(run))[-5:] == [20, 21, 22, 23, 24]
    new = json.loads((run / layout.CONFIG).read_text())["values"]
    assert {key for key in old if new[key] != old[key]} == {"algo.max_iterations", "training.log_dir"}
    mpstrain("export", run, "--for=unitree", "-o", tmp_path / "folder", env=source)
    assert (tmp_path / "folder/exported/policy.onnx").exists()


def test_a_damaged_newest_checkpoint_falls_back_with_a_warning_and_is_kept(stored):
    with (layout.checkpoints(stored)[0] / "replay.bin").open("r+b") as file:
        file.write(b"rot")
    (stored / "checkpoints/.partial").mkdir()
    (stored / "checkpoints/.partial/state.safetensors").write_text("as a kill during a save leaves it")
    go_on(stored)
    assert summary(stored)["resumed_from_iteration"] == 10
    assert "replay.bin does not match its checksum" in summary(stored)["warnings"][0]
    assert len(list(stored.glob("checkpoints/damaged-*/replay.bin"))) == 1
    assert list(scalars.read_points(stored)) == list(range(1, 31))


def test_a_run_with_no_usable_checkpoint_is_never_started_over(stored):
    first, second = layout.checkpoints(stored)
    (first / "manifest.json").write_text('{"schema_version": 99}')
    with pytest.raises(InputError, match="newer mpstrain"):
        checkpoints.resume_point(stored)
    (first / "manifest.json").unlink()
    (second / "state.safetensors").unlink()
    with pytest.raises(InputError, match="no checkpoint in"):
        checkpoints.resume_point(stored)
    assert layout.checkpoints(stored) == [first, second]


def test_a_full_disk_is_named_and_keeps_the_last_good_checkpoint(stored):
    go_on(stored, 1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)))
    assert summary(stored)["error"]["reason"] == "StorageFailed"
    assert "iteration-000000020 is intact" in summary(stored)["error"]["message"]
    assert checkpoints.resume_point(stored).name == "iteration-000000020"
    assert len(list((stored / "checkpoints").iterdir())) == 2


def test_another_configuration_is_refused_by_its_keys(stored):
    old = records.read_config(stored)
    given = {key: old.values[key] for key in old.given}

    def resume(changes, algorithm="fastsac"):
        return resolved(Request("pendulum", algorithm, None, given | changes), old)

    harmless = {"algo.max_iterations": 99, "training.replay_pipeline": "gpu_resident", "algo.batch_size": "1_6"}
    assert resume(harmless).values["algo.max_iterations"] == 99
    with pytest.raises(InputError, match=r"algo.gamma was 0.97 and is now 0.5; algo.seed was 1 and is now 2"):
        resume({"algo.seed": 2, "algo.gamma": 0.5})
    with pytest.raises(InputError, match="algorithm was fastsac and is now sac"):
        resume({}, "sac")


@pytest.mark.slow
def test_init_from_takes_the_whole_state_or_the_weights_alone(stored, tmp_path):
    go_on(tmp_path / "whole", settings={"training.init_from": stored})
    for checkpoint in layout.checkpoints(stored):
        (checkpoint / "replay.bin").unlink()
    only = {
        "training.init_from": stored,
        "training.init_weights_only": "true",
        "algo.max_iterations": 3,
        "algo.algo_params.learning_rate": 1e-30,
        "algo.num_envs": 3,
    }
    go_on(tmp_path / "weights", settings=only)
    assert (summary(tmp_path / "whole")["resumed_from_iteration"], is_clean(tmp_path / "whole")) == (20, True)
    assert summary(tmp_path / "weights")["total_env_steps"] == 9
    taken, source = (dict(snapshot.find(run).policy().named_parameters()) for run in (tmp_path / "weights", stored))
    torch.testing.assert_close(taken, source)


@pytest.mark.slow
def test_an_environment_with_no_state_restarts_its_episodes_and_keeps_the_rest(tmp_path):
    for iterations in (10, 14):
        mpstrain(*training(tmp_path, {"algo.max_iterations": iterations}, "gym:InvertedPendulum-v5"))
    late, early = layout.checkpoints(tmp_path)
    state = safetensors.torch.load_file(late / "state.safetensors")
    assert (
        (late / "replay.bin")
        .read_bytes()
        .startswith((early / "replay.bin").read_bytes()[: -TINY["algo.num_envs"] * 48])
    )
    assert (state["loop/updates"], state["agent/critic_optimizer.step"]) == (12, 12)
    assert state["collector/episodes/running"][:, 1].max() <= 4


DRAWING = """
import random
import numpy
import torch
from mpstrain.tasks.pendulum import Pendulum

class Task(Pendulum):
    capturable = False

    def step(self, action):
        return super().step(action + torch.rand(1) + random.random() + numpy.random.rand())
"""


@pytest.mark.slow
def test_a_task_that_is_not_capturable_resumes_exactly_whichever_global_generator_it_draws_from(tmp_path):
    (tmp_path / "own.py").write_text(DRAWING)
    for name, iterations in (("whole", 25), ("cut", 12), ("cut", 25)):
        mpstrain(*training(name, {"algo.max_iterations": iterations}, "own:Task"), cwd=tmp_path)
    assert summary(tmp_path / "cut")["policy_sha256"] == summary(tmp_path / "whole")["policy_sha256"]


@pytest.mark.slow
def test_a_time_limit_completes_the_run_and_counts_every_attempt(tmp_path):
    keys = {"algo.max_iterations": 10**7, "training.max_minutes": 0.02}

    def ending():
        state = safetensors.torch.load_file(layout.checkpoints(tmp_path)[0] / "state.safetensors")
        found = summary(tmp_path)
        assert (found["status"], is_clean(tmp_path)) == ("completed", True)
        assert max(scalars.read_points(tmp_path)) == found["completed_iterations"]
        return found["completed_iterations"], float(state["loop/seconds"])

    mpstrain(*training(tmp_path, keys, algo="fastsac"))
    iterations, seconds = ending()
    assert seconds >= 1.2
    assert (
        "at training.max_minutes already"
        in mpstrain(
            *training(tmp_path / "heir", keys | {"training.init_from": tmp_path}, algo="fastsac"), code=2
        ).stderr
    )
    mpstrain("train", "--resume", tmp_path, f"training.max_minutes={(seconds + 0.5) / 60}")
    assert ending() > (iterations, seconds + 0.49)
