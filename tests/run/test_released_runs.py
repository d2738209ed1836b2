"""A run is stored by a release's own code, and then both that code and today's take it further."""

import json
import re
import shlex
import shutil
import sys

import numpy as np
import pytest

from mpstrain.config import keys
from mpstrain.config.registry import TASKS
from tests import releases
from tests.programs import mpstrain, summary, training
from tests.robots import placed
from tests.testbed.cache import REPOSITORY

pytestmark = [pytest.mark.history, pytest.mark.slow]


@pytest.mark.parametrize(
    ("release", "task"),
    [
        (releases.FIRST, "g1_walk_flat"),
        (releases.FIRST, "g1_motion_tracking"),
        (releases.SECOND, "g1_walk_flat"),
        (releases.SECOND, "g1_motion_tracking"),
        (releases.SECOND, "go1_walk_flat"),
        (releases.SECOND, "calm_knees:task"),
    ],
)
def test_a_stored_run_plays_resumes_and_exports_with_the_task_that_it_was_trained_on(tmp_path, release, task):
    shutil.copy(REPOSITORY / "docs/examples/robots/calm_knees.py", tmp_path)
    then = {"env": {"PYTHONPATH": releases.unpack(tmp_path, release) / "trainer"}, "cwd": tmp_path}
    theirs, ours, heir = (tmp_path / name for name in ("theirs", "ours", "heir"))
    # The actions stay random, so that rounding in the updates cannot part the two.
    given = {"algo.replay_buffer_n": 128, "algo.learning_starts": 100, "env.rewards.action_rate": -1}
    given |= {"algo.max_iterations": 101, "algo.save_interval": 20, "training.keep_checkpoints": 10}
    mpstrain(*training(theirs, given | {"training.export_onnx": "true"}, task, "fastsac"), **then)
    # Ours is that run as it would be after a kill at its first checkpoint.
    later = "iteration-0000000[468]0", "iteration-00000010?", "policy.json", "policy.onnx", "run_summary.json"
    shutil.copytree(theirs, ours, ignore=shutil.ignore_patterns(*later))
    assert [saved.name for saved in ours.glob("checkpoints/iteration-*")] == ["iteration-000000020"]

    # A copy of a run may be anyone's, so a task that is code must be named.
    named = [f"--task={task}"] if ":" in task else []
    before = json.loads(mpstrain("play", ours, "--json", **then).stdout)
    now = json.loads(mpstrain("play", ours, "--json", *named, cwd=tmp_path).stdout)
    # Those releases played with their penalties eased. The replay below shows that the rewards are the same.
    same = {name: value for name, value in before.items() if not name.endswith("_return")}
    assert {name: now[name] for name in same} == pytest.approx(same, rel=0.01)

    mpstrain(*training(heir, given | {"training.init_from": ours}, task, "fastsac"), cwd=tmp_path)
    mpstrain("train", "--resume", ours, *named, cwd=tmp_path)
    expected, *found = (
        np.fromfile(run / "checkpoints/iteration-000000101/replay.bin", np.float32).reshape(101, 4, -1)[:40]
        for run in (theirs, ours, heir)
    )
    assert all(np.allclose(rows, expected, atol=0.01) for rows in found)

    released = json.loads((theirs / "policy.json").read_text())
    mpstrain("export", theirs)
    exported = json.loads((theirs / "policy.json").read_text())
    assert {name: exported[name] for name in released} == released
    if task != "g1_motion_tracking":
        assert exported["gait_phase_is_0_at_a_zero_command"] is (release != releases.FIRST)
        assert "0.50" in mpstrain("sim2sim", theirs, "--command=0.5,0,0", "--seconds=0.1").stdout


OWN_TASK = """
from mpstrain.tasks.pendulum import Pendulum

def task(context, size=1):
    assert size == 2
    return Pendulum(context)
"""


@pytest.mark.parametrize(
    ("release", "flags", "runs"),
    [(releases.FIRST, [], [""]), (releases.SECOND, ["--sweep=seed=1,2"], ["seed-1", "seed-2"])],
)
def test_a_stored_own_task_and_a_stored_sweep_play_resume_and_export(tmp_path, release, flags, runs):
    (tmp_path / "own.py").write_text(OWN_TASK)
    then = {"env": {"PYTHONPATH": f"{releases.unpack(tmp_path, release) / 'trainer'}:{tmp_path}"}, "cwd": tmp_path}
    stored, last = tmp_path / "stored", tmp_path / "stored" / runs[-1]
    mpstrain(*training(stored, {"env.size": 2}, "own:task"), *flags, **then)
    before, now = (json.loads(mpstrain("play", last, "--json", **how).stdout) for how in (then, {"cwd": tmp_path}))
    assert now["mean_return"] == pytest.approx(before["mean_return"])
    mpstrain("export", last)
    assert json.loads((last / "policy.json").read_text())["policy_sha256"] == summary(last)["policy_sha256"]
    mpstrain("train", "--resume", stored, "algo.max_iterations=30", cwd=tmp_path)
    for name in runs:
        assert [summary(stored / name)[count] for count in ("resumed_from_iteration", "completed_iterations")] == [
            25,
            30,
        ]


@pytest.mark.parametrize("task", ["g1_walk_flat", "go1_walk_flat", "g1_motion_tracking"])
def test_the_changelogs_keys_give_a_new_run_the_task_of_the_last_release(tmp_path, task):
    script = f"from mpstrain.contract.config.registry import TASKS; print(TASKS['{task}'].options().model_dump_json())"
    then = {"PYTHONPATH": releases.unpack(tmp_path, releases.SECOND) / "trainer"}
    released = keys.flatten({"env": json.loads(mpstrain(script, program=(sys.executable, "-c"), env=then).stdout)})
    expected = placed.stored_keys(task, released)
    groups = re.findall(r"(?m)^# (.*)\n((?:'?env\..*\n)+)", (REPOSITORY / "CHANGELOG.md").read_text())
    given = keys.parse_assignments(word for names, words in groups if task in names for word in shlex.split(words))
    assert TASKS[task].checked_options(given) == TASKS[task].checked_options(expected)
