"""A user's task works as written, or its mistake is named before it costs any training."""

import json
import subprocess

import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.cuda.routing import route
from mpstrain.host import shared_memory
from mpstrain.run import scalars
from mpstrain.run.inputs import for_training
from mpstrain.training.collector import Collector
from tests.configs import plain
from tests.programs import has_ended, is_clean, mpstrain, own_process, started, summary, training
from tests.testbed.commands import wait_until

ODD = "tests.tasks.odd_tasks:"


def collector(name, keys=None):
    config = plain(ODD + name, keys=keys)
    on_the_cpu = route(config.request(), "cpu")
    with own_process():
        made = Collector(config.task, 1, on_the_cpu, for_training(config.task, None, None, None))
        made.start(config, on_the_cpu, 1, shared_memory.create())
    return made


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("ScalarBounds", "spec.action_low cannot be -1.0"),
        ("ObjectInSpec", "spec that cannot be stored.*object"),
        ("NanStart", r"NaN or infinity, at the entries \[1\]"),
        ("IntState", "gave 'steps' as int from `state_dict`"),
        ("LoadsAnotherKey", "(?s)cannot restore its own state.*KeyError: 'steps'"),
    ],
)
def test_a_mistake_that_can_be_known_at_the_start_is_refused_then(name, said):
    with pytest.raises(InputError, match=said):
        collector(name).try_a_restore()


def test_a_task_that_cannot_load_its_state_gets_a_warning_and_restarts_its_episodes():
    made = collector("NoLoad")
    assert "restarts its episodes" in made.try_a_restore()[0]
    assert not made.restore(made.save(), same_task=True)


@pytest.mark.parametrize(
    ("part", "said"),
    [
        ("one column", r"actor as torch.float32 \(16, 1\)"),
        ("one row", r"actor as torch.float32 \(1, 2\)"),
        ("reward column", r"reward as torch.float32 \(16, 1\)"),
        ("int flags", "terminated as torch.int64"),
        ("text metric", "the metric 'phase' as 'walk'"),
        ("tuple", "It must return a Step"),
    ],
)
def test_a_result_that_goes_wrong_later_never_reaches_the_replay(part, said):
    stepper = collector("ChangesLater", {"env.part": part})._stepper
    with torch.no_grad():
        stepper.step()
        stepper.step()
        with pytest.raises(InputError, match=said):
            stepper.step()


@pytest.mark.slow
def test_a_mistake_in_the_state_exits_2_before_training(tmp_path):
    assert "InvalidTask" in mpstrain(*training(tmp_path, task=ODD + "IntState"), code=2).stderr
    assert summary(tmp_path)["completed_iterations"] == 0


@pytest.mark.slow
def test_arrays_in_the_spec_rare_metrics_and_prints_all_work(tmp_path):
    keys = {"training.env_steps_per_sync": 4, "algo.use_symmetry": True, "training.export_onnx": True}
    mpstrain(*training(tmp_path, keys, ODD + "Talkative"))
    assert [point["odd"] for point in scalars.read_points(tmp_path).values()] == list(range(2, 100, 4))
    described = json.loads((tmp_path / "policy.json").read_text())
    assert (described["action_low"], described["gains"]) == ([-1, -1], {"kp": [1, 2]})
    first, second = (mpstrain("play", tmp_path, "--json") for _ in range(2))
    assert json.loads(first.stdout) == json.loads(second.stdout)
    assert {"from Python", "from C"} <= set(first.stderr.splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["completes", "crashes", "is killed"])
def test_no_child_of_a_task_outlives_the_run(tmp_path, ending):
    run, pid_file = tmp_path / "run", tmp_path / "pid"
    keys = {"crashes": {"env.crash_at": 5}, "is killed": {"algo.max_iterations": 10**6}}.get(ending, {})
    with started(*training(run, keys | {"env.pid_file": pid_file}, ODD + "Forking"), stderr=subprocess.DEVNULL) as it:
        if ending == "is killed":
            wait_until(lambda: list(run.glob("events.*")), "training")
            it.kill()
        # The stall timeout is ten minutes.
        assert it.wait(120) == {"completes": 0, "crashes": 1, "is killed": -9}[ending]
    wait_until(lambda: has_ended(int(pid_file.read_text())), "the child to end", 10)
    if ending == "crashes":
        assert "killed by SIGSEGV" in summary(run)["error"]["message"]
    assert ending != "completes" or is_clean(run)
