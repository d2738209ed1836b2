import json
import sys

import pytest

from tests.gpu.stages import STAGES
from tests.programs import mpstrain

GPU_CHECK = (sys.executable, "-m", "tests.gpu")


def results(folder):
    return {file.stem: json.loads(file.read_text()) for file in folder.glob("runs/gpu-check/*.json")}


def test_with_no_gpu_it_says_so_and_fails(tmp_path):
    assert "there is no GPU" in mpstrain(program=GPU_CHECK, code=1, cwd=tmp_path).stderr


def test_a_stage_that_fails_writes_its_json_too(simulated, tmp_path):
    # Without the preloaded runtime, torch can run no kernel.
    assert "replay failed" in simulated.mpstrain("replay", program=GPU_CHECK, code=1, cwd=tmp_path).stderr
    assert "NoGpu" in results(tmp_path)["replay"]["commands"][0]["stderr"]


@pytest.mark.xdist_group("warp")
def test_every_stage_runs_to_its_end_on_the_simulated_gpu(gpu, tmp_path):
    done = gpu.mpstrain("--quick", program=GPU_CHECK, code=None, cwd=tmp_path)
    found = results(tmp_path)
    failures = [stage["commands"] for stage in found.values() if stage["result"] != "passed"]
    assert (done.returncode, failures, found.keys()) == (0, [], STAGES.keys()), done.stdout + done.stderr
    assert "ACTIVE\n" in found["probe"]["measured"]["replies"].values()
    published = {name: found[name]["measured"]["arguments"][0] for name in ("g1-walk", "g1-tracking")}
    assert published == {"g1-walk": "--algo=fastsac", "g1-tracking": "--algo=flashsac"}
    assert {run["processes_left"] for run in found["sharing"]["measured"]["runs"]} == {0}
