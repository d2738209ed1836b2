"""Nothing of the user's is overwritten, and a directory that shows earlier work is never started over."""

import shutil

import pytest

from mpstrain.api.errors import InputError
from mpstrain.results import export, report
from mpstrain.run import snapshot
from mpstrain.run.directory import refuse_to_start_over, set_summary_aside
from tests.programs import mpstrain, training
from tests.testbed.cache import REPOSITORY

STORED = REPOSITORY / "tests/formats/1/run"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def test_a_run_whose_checkpoints_are_gone_is_refused_and_left_as_it_was(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    before = contents(run)
    for words in (training(run), ("train", "--resume", run)):
        assert "earlier work (best_policy.safetensors" in mpstrain(*words, code=2).stderr
    assert contents(run) == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("policy.onnx", "an export"),
        ("policy.json", "{}"),
        ("checkpoints/damaged-iteration-000000010-1/replay.bin", ""),
        ("run_summary.json", '{"status": "interrupted", "policy_sha256": "ab"}'),
        ("run_summary.earlier.json", '{"status": "completed"}'),
        ("run_summary.json", '{"another": "program"}'),
        ("run_config.json", '{"another": "program"}'),
    ],
)
def test_any_one_sign_of_earlier_work_is_enough(tmp_path, name, text):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=name.split("/replay")[0]):
        refuse_to_start_over(tmp_path)


def test_an_attempt_that_ended_before_its_first_checkpoint_may_be_made_again(tmp_path):
    for path in (STORED / "run_config.json", *STORED.glob("events.*")):
        shutil.copy(path, tmp_path)
    (tmp_path / "checkpoints/.partial").mkdir(parents=True)
    (tmp_path / "run_summary.json").write_text('{"status": "failed", "completed_iterations": 7}')
    refuse_to_start_over(tmp_path)
    set_summary_aside(tmp_path)
    (tmp_path / "run_summary.json").write_text('{"status": "failed"}')
    set_summary_aside(tmp_path)
    assert [path.read_text()[-2] for path in tmp_path.glob("run_summary*")] == ["7"]


@pytest.mark.parametrize("name", ["robot.json", "robot.onnx"])
def test_an_export_never_replaces_a_file_that_is_not_ours(tmp_path, name):
    (tmp_path / name).write_text('{"joints": 12}')
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"would replace .*{name}"):
        export.export(snapshot.find(STORED), tmp_path / "robot.onnx")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_an_export_and_a_report_replace_their_own_files_only(tmp_path):
    for checkpoint in sorted(STORED.glob("checkpoints/*")):
        export.export(snapshot.find(checkpoint), tmp_path / "robot.onnx")
        report.write([STORED], tmp_path / "report.html")
    assert '"iteration": 20' in (tmp_path / "robot.json").read_text()
    with pytest.raises(InputError, match="not a report"):
        report.write([STORED], tmp_path / "robot.json")


def test_a_path_that_cannot_give_the_policy_that_was_asked_for_says_why(tmp_path):
    with pytest.raises(InputError, match="--best chooses among a run's policies"):
        snapshot.find(STORED / "checkpoints/iteration-000000010", best=True)
    (tmp_path / "policy.onnx").touch()
    with pytest.raises(InputError, match=r"is an export.*Give the run directory"):
        snapshot.find(tmp_path / "policy.onnx")
