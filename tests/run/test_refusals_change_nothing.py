"""Commands come in a seeded order. None that exits 2 or 3 may change a byte of any earlier run or sweep."""

import random
import shutil

import pytest

from tests.programs import mpstrain, summary, training

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("refusals")]

TASK = """
import os
from mpstrain.tasks.pendulum import Pendulum

def task(context):
    assert open("goal.json").read()
    return None if os.environ.get("BROKEN") else Pendulum(context)
"""
MPS, SEEDS = "training.cuda_process_sharing=mps", "--sweep=seed=1,2"
RUN, SWEEP = training("runs/one", task="own:task"), training("runs/sweep", task="own:task")
# Each gives the variables and the words of a command.
REFUSED = [
    ({}, [*SWEEP, SEEDS, "algo.gamma=0.9"]),
    ({}, [*SWEEP, "--sweep=seed=2,7", "algo.gamma=0.9"]),
    ({}, [*SWEEP, "--sweep=seed=8", "env.typo=1"]),
    ({}, [*SWEEP, "--sweep=seed=9", MPS]),
    ({}, ["train", "--resume=runs/sweep", "algo.max_iterations=5"]),
    ({"BROKEN": 1}, ["train", "--resume=runs/sweep", "algo.max_iterations=99"]),
    ({}, SWEEP),
    ({}, [*RUN, SEEDS]),
    ({}, [*RUN, "algo.gamma=0.9"]),
    ({}, training("runs/one")),
    ({}, ["train", "--resume=runs/one", "algo.max_iterations=5"]),
    ({}, ["train", "--resume=runs/one", "training.device=cuda"]),
    ({"BROKEN": 1}, ["train", "--resume=runs/one"]),
    (
        {"CXX": "absent", "PATH": "/absent"},
        ["train", "--resume=runs/one", "algo.max_iterations=99", "algo.algo_params.use_compile=true"],
    ),
    ({}, ["export", "runs/one", "-o", "runs/one/run_config.onnx"]),
    ({}, ["report", "runs", "-o", "runs/one/run_summary.json"]),
]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusals")
    (folder / "own.py").write_text(TASK)
    (folder / "goal.json").write_text("1")
    mpstrain(*RUN, "algo.save_interval=20", cwd=folder)
    mpstrain(*SWEEP, SEEDS, cwd=folder)
    # A resume would rename this checkpoint.
    (folder / "runs/one/checkpoints/iteration-000000025/replay.bin").write_text("rot")
    return folder


@pytest.mark.parametrize("seed", [0, 1])
def test_a_refused_command_changes_no_file_and_the_runs_go_on_afterwards(project, tmp_path, seed):
    """Between them, the two sequences hold every refusal."""
    dice, runs = random.Random(seed), project / "runs"
    shutil.copytree(runs, tmp_path / "runs")
    further = [({}, ["train", f"--resume=runs/{name}", "algo.max_iterations=30"]) for name in ("one", "sweep")]
    commands = [*random.Random(0).sample(REFUSED, len(REFUSED))[seed::2], *further]
    dice.shuffle(commands)
    try:
        for variables, words in commands:
            before, is_refused = contents(runs), (variables, words) in REFUSED
            done = mpstrain(*words, cwd=project, env=variables, code=None)
            assert done.returncode in ((2, 3) if is_refused else (0,)), (words, done.stderr)
            assert (contents(runs) == before) == is_refused, words
        assert {summary(run.parent)["completed_iterations"] for run in runs.rglob("run_config.json")} == {30}
    finally:
        shutil.rmtree(runs)
        shutil.move(tmp_path / "runs", runs)
