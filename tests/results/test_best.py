"""The best policy goes by the task's score in an evaluation, and an export never lags behind its policy."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from mpstrain.cuda.routing import route
from mpstrain.host import shared_memory
from mpstrain.results import best
from mpstrain.results.evaluate import Played
from mpstrain.run import inputs, layout, records, snapshot
from mpstrain.training.collector import Collector
from tests.programs import mpstrain, summary, training
from tests.testbed.cache import REPOSITORY


@pytest.mark.parametrize(
    ("scores", "chosen", "evaluations"),
    [
        ({"last": [-370] * 3, "peak": [-657] * 3}, "last", 2),
        ({"last": [-370] * 3, "peak": [-150] * 3}, "peak", 6),
        ({"last": [-370] * 3, "lucky": [-150, -150, -371]}, "last", 6),
        ({"last": [1000] * 3, "alike": [1005] * 3}, "last", 2),
        ({"last": [1] * 3, "better": [3] * 3, "good": [2] * 3}, "better", 7),
        ({"last": [None] * 3, "peak": [1] * 3}, "last", 2),
    ],
)
def test_an_earlier_policy_is_best_only_if_it_wins_clearly_and_again(scores, chosen, evaluations):
    last, *earlier = (SimpleNamespace(header=SimpleNamespace(policy_sha256=name)) for name in scores)
    asked = []

    def play(policy, number):
        asked.append(policy)
        return Played(None, {}, scores[policy.header.policy_sha256][number])

    played, found = best.choose(last, [*earlier, last], play)
    assert (played.score, found.header.policy_sha256, len(asked)) == (scores["last"][0], chosen, evaluations)


# It pays for a high action and is scored by a low one, so learning makes its policy worse.
PERVERSE = """
from dataclasses import replace
from tests.training.toy_tasks import Counter

class Task(Counter):
    spec = replace(Counter.spec, score={"height": -1})

    def step(self, action):
        return replace(super().step(action), reward=action[:, 0], metrics={"task/height": action[:, 0]})
"""


@pytest.mark.slow
def test_the_best_policy_goes_by_the_score_and_outlasts_more_training(tmp_path):
    (tmp_path / "own.py").write_text(PERVERSE)
    run, keys = (
        tmp_path / "run",
        {"algo.max_iterations": 150, "training.no_play": None, "algo.algo_params.initial_alpha": 0.01},
    )
    said = mpstrain(*training(run, keys, "own:Task"), cwd=tmp_path).stderr
    assert re.search(r"iteration 150/150 .* score -([\d.]+) \(height \1\)", said)
    first = summary(run)["best_iteration"]
    assert f"The policy of iteration {first} is better" in said
    last, chosen = (json.loads(mpstrain("play", run, "--json", *flag).stdout) for flag in ([], ["--best"]))
    assert (chosen["iteration"], last["score"]) == (first, pytest.approx(summary(run)["score"]))
    assert chosen["score"] > last["score"] + 0.1
    assert chosen["mean_return"] < last["mean_return"]

    (run / layout.PEAK_POLICY).unlink()
    mpstrain("train", "--resume", run, "algo.max_iterations=160")
    assert snapshot.find(run, best=True).header.iteration == first


@pytest.mark.slow
def test_after_a_resume_with_the_export_off_no_older_export_stands_for_the_policy(tmp_path):
    run = tmp_path / "run"
    mpstrain(*training(run, {"training.export_onnx": None}, "go1_walk_flat", "fastsac"))
    older = shutil.copytree(run, tmp_path / "older", ignore=shutil.ignore_patterns("checkpoints"))
    mpstrain("train", "--resume", run, "algo.max_iterations=60", "training.export_onnx=false")
    assert sorted(path.name for path in run.glob("policy*")) == ["policy.iteration-25.json", "policy.iteration-25.onnx"]
    assert snapshot.find(run, best=True).header.iteration == 60

    def trial(path):
        return mpstrain("sim2sim", path, "--command=0.5,0,0", "--seconds=0.1", "--json").stdout

    # An earlier release left its export in place.
    for name in (layout.ONNX, layout.DESCRIPTION):
        shutil.copy(older / name, run)
    assert trial(older) != trial(run) == trial(mpstrain("export", run, "-o", tmp_path / "new.onnx").stdout.strip())


@pytest.mark.slow
def test_an_export_that_cannot_be_written_fails_the_run_which_a_resume_then_completes(tmp_path):
    (tmp_path / layout.ONNX).mkdir()
    assert "the policy is saved" in mpstrain(*training(tmp_path, {"training.export_onnx": None}), code=1).stderr
    assert (summary(tmp_path)["status"], summary(tmp_path)["error"]["reason"]) == ("failed", "ExportFailed")
    (tmp_path / layout.ONNX).rmdir()
    mpstrain("train", "--resume", tmp_path)
    assert (summary(tmp_path)["resumed_from_iteration"], (tmp_path / layout.ONNX).is_file()) == (25, True)


def test_two_policies_of_a_run_meet_the_same_episodes(tmp_path, monkeypatch):
    run = shutil.copytree(REPOSITORY / "tests/formats/2/run", tmp_path / "run")
    config, played = records.read_config(run), []
    on_the_cpu = route(config.request(), "cpu")
    collector = Collector(config.task, 1, on_the_cpu, inputs.for_training(config.task, None, None, None))
    collector.start(config, on_the_cpu, 1, shared_memory.create())

    def choose(last, earlier, play):
        played.extend(play(last, number).score for number in (0, 1, 0, 1))
        return None, last

    monkeypatch.setattr(best, "choose", choose)
    collector.evaluate(layout.checkpoints(run)[0], run)
    assert played[0] == played[2] != played[1] == played[3]
