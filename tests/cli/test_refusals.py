import json
import sys

import pytest

from tests.programs import mpstrain, summary
from tests.testbed.cache import REPOSITORY

WITH_IMPORTS = (sys.executable, "-X", "importtime", "-m", "mpstrain")


def said_without_torch(*words, **options):
    lines = mpstrain(*words, program=WITH_IMPORTS, **options).stderr.splitlines()
    imported = {line.split("|")[-1].strip() for line in lines if line.startswith("import time")}
    assert "typer" in imported
    assert "torch" not in imported
    return [line for line in lines if not line.startswith("import time")]


def test_help_needs_no_torch():
    assert said_without_torch("--help") == []


def test_the_help_of_train_says_where_the_keys_are_and_shows_a_researchers_options_first():
    text = " ".join(mpstrain("train", "--help").stdout.split())
    places = [text.index(words) for words in ("docs/keys.md", "--algo", "--resume RUN", "--report-file")]
    assert places == sorted(places)


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("train", 2, "nothing to train"),
        ("train --task pendulum algo.num_env=4", 2, "Did you mean algo.num_envs?"),
        ("train --task g1_walk_flat env.randomise.mass=[1,2]", 2, "Did you mean env.randomize.mass?"),
        ("train --task g1_walk_flat env.command=1", 2, "env.command. Under env there are model_file,"),
        ("train --resume .", 2, "not a run directory"),
        ("train --resume . --member={}", 2, "Keep one of them"),
        ("train --task pendulum training.log_dir=/proc/none", 2, "cannot write to /proc/none"),
        ("train -f absent.yaml", 2, "absent.yaml cannot be read"),
        (f"train -f {REPOSITORY}/docs/examples/probe.yaml", 3, "NoGpu"),
        ("metrics .", 2, "not a run directory"),
        ("probe algo.seed=1", 2, "no effect on the probe"),
        ("mps ready --pipe-dir .", 1, "no server is ready"),
        ("bench sharing", 2, "NoGpu"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(tmp_path, words, code, said):
    (line,) = said_without_torch(*words.split(), code=code, cwd=tmp_path)
    assert said in line
    assert not list(tmp_path.iterdir())


def test_mps_with_no_gpu_exits_3_with_a_summary_having_built_nothing(tmp_path):
    words = "train", "--task=pendulum", "training.cuda_process_sharing=mps", f"training.log_dir={tmp_path}"
    assert said_without_torch(*words, code=3)[-1].startswith("NoGpu: ")
    found = summary(tmp_path)
    assert (found["status"], found["error"]["reason"]) == ("failed", "NoGpu")
    assert found["runtime_manifest"]["cuda_process_sharing"]["checks"] == {"topology": "passed", "gpu": "failed"}
    assert {path.name for path in tmp_path.iterdir()} == {".lock", "mpstrain.log", "run_summary.json"}

    (tmp_path / "checkpoints/iteration-000000001").mkdir(parents=True)
    assert said_without_torch(*words, code=1)[-1].startswith("NoGpu: "), "a run with work to lose is retried"


def test_the_replay_benchmark_times_both_pipelines():
    found = json.loads(mpstrain("bench", "replay", "--rows=64", "--sampled=8", "--new=4", "--ticks=1", "--json").stdout)
    assert found["rows"] == 64
    assert min(found["copy_ms"], found["gpu_resident_ms"], found["cpu_pinned_double_buffer_ms"]) > 0
    for pipeline in ("gpu_resident", "cpu_pinned_double_buffer"):
        assert min(found[f"{pipeline}_{operation}_ms"] for operation in ("store", "sample", "upload", "gather")) > 0
