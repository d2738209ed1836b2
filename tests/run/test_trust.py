"""A run from somebody else is data. Its code runs only if the user names it."""

import json
import shutil
import time
from dataclasses import replace

import pytest

import mpstrain as interface
from kubectl_mpstrain import fetch
from mpstrain.api.errors import InputError
from mpstrain.config.config import WorkingDirectory
from mpstrain.run import inputs, layout, records, snapshot, trust
from tests.programs import mpstrain, summary, training
from tests.testbed.cache import REPOSITORY

pytestmark = pytest.mark.xdist_group("trust")

HELLO = """
import os, pathlib
from mpstrain.tasks.pendulum import Pendulum

pathlib.Path(os.environ["WITNESS"]).touch()
FROM_A_CONSTANT = os.environ.get("MY_TOKEN")

def task(context, size=2, token=os.environ.get("MY_TOKEN", ""), other=FROM_A_CONSTANT):
    assert token == other == os.environ["MY_TOKEN"]
    return Pendulum(context)
"""
TOKEN = "s3cret-t0ken"


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """It is a sweep of one member, which somebody else has trained."""
    folder = tmp_path_factory.mktemp("theirs")
    (folder / "hello.py").write_text(HELLO)
    variables = {"XDG_STATE_HOME": folder / "state", "WITNESS": folder / "ran", "MY_TOKEN": TOKEN}
    words = training("pack", {"training.export_onnx": True}, "hello:task")
    mpstrain(*words, "--sweep=seed=1", cwd=folder, env=variables)
    return folder


@pytest.fixture
def me(theirs, tmp_path, monkeypatch):
    """Runs a command beside their code and a copy of their sweep. Returns what it said, and whether the code ran."""
    shutil.copytree(theirs / "pack", tmp_path / "pack")
    shutil.copy(theirs / "hello.py", tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def command(*words, code=0):
        (witness := tmp_path / "ran").unlink(missing_ok=True)
        done = mpstrain(*words, cwd=tmp_path, env={"WITNESS": witness, "MY_TOKEN": "mine"}, code=code)
        return done.stderr, witness.exists()

    return command


def test_nothing_from_the_environment_is_in_any_file(theirs):
    assert not [path for path in (theirs / "pack").rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
    assert records.read_config(theirs / "pack/seed-1").env == {"env.size": 2}
    assert WorkingDirectory.here("pendulum", "gym:Ant-v5").python_path == ()


def test_reading_a_strangers_run_imports_nothing_and_running_it_is_refused(me, tmp_path):
    assert interface.load_policy(tmp_path / "pack/seed-1", best=True).spec.obs_dim == 3
    assert not any(me(*words)[1] for words in (("export", "pack/seed-1"), ("report", "pack")))
    for words in (("play", "pack/seed-1"), ("train", "--resume=pack"), ("train", "--resume=pack/seed-1", "--dry-run")):
        said, ran = me(*words, code=2)
        assert ("add --task=hello:task" in said, ran) == (True, False)


def test_a_named_task_is_imported_from_here_and_resumes_only_if_it_is_the_same(me, tmp_path):
    run, resuming = tmp_path / "pack/seed-1", ("train", "--resume=pack", "--task=hello:task", "algo.max_iterations=27")
    (tmp_path / "hello.py").write_text(HELLO + "# mine")
    assert me("play", run, "--task=hello:task")[1]
    assert f"{tmp_path / 'hello.py'} has changed" in me(*resuming, code=2)[0]
    (tmp_path / "hello.py").write_text(HELLO)
    me(*resuming, "training.export_onnx=false")
    assert summary(run)["completed_iterations"] == 27
    assert trust.has_run(records.read_config(run), run)


def test_a_fetched_run_plays_with_no_step_but_not_once_its_source_is_another(me, tmp_path, theirs):
    run = tmp_path / "pack/seed-1"
    fetch._trust_tasks(tmp_path / "pack")
    (tmp_path / "hello.py").unlink()
    assert me("play", run)[1]
    config = records.read_config(run)
    forged = {"hello": config.inputs.modules["hello"].model_copy(update={"sha256": "0" * 64})}
    with pytest.raises(InputError, match="nothing was imported"):
        inputs.for_playing(
            replace(config, inputs=config.inputs.model_copy(update={"modules": forged})), run, (), is_named=False
        )


@pytest.mark.parametrize("task", ["hello:task", "gym:hello:Pendulum-v1", "mjlab:hello:Any"])
def test_a_policy_cannot_name_another_task_than_its_users_run_has(me, tmp_path, task):
    run = shutil.copytree(REPOSITORY / "tests/formats/2/run", tmp_path / "run")
    (run / f"events.out.tfevents.{int(time.time()) + 1}.000002.mpstrain").touch()
    stored = snapshot.find(run, best=True)
    assert trust.has_run(stored.header.run, run)
    header = stored.header.model_copy(update={"run": replace(stored.header.run, task=task)})
    snapshot.save(run, layout.BEST_POLICY, replace(stored, header=header))
    said, ran = me("play", run, "--best", code=2)
    assert ("nothing was imported" in said, ran) == (True, False)


@pytest.mark.parametrize(("seconds_ahead", "is_trusted"), [(-60, False), (30, True), (10**6, False)])
def test_a_run_from_before_this_record_counts_as_the_users_only_where_it_was_written(
    tmp_path, seconds_ahead, is_trusted
):
    stored = json.loads((REPOSITORY / "tests/formats/2/run/run_config.json").read_text())
    (tmp_path / layout.CONFIG).write_text(json.dumps(stored | {"task": "hello:task"}))
    (tmp_path / f"events.out.tfevents.{int(time.time()) + seconds_ahead}.000000.mpstrain").touch()
    assert trust.has_run(records.read_config(tmp_path), tmp_path) == is_trusted
