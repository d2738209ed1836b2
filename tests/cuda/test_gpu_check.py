import json
import sys

import pytest

from tests.gpu.stages import STAGES
from tests.programs import mpstrain

GPU_CHECK = (sys.executable, "-m", "tests.gpu")
MEASURED_AS_EXPECTED = {
    "probe": lambda measured: "ACTIVE\n" in measured["replies"].values(),
    "sharing": lambda measured: {run["processes_left"] for run in measured["runs"]} == {0},
    "g1-walk": lambda measured: measured["arguments"][0] == "--algo=fastsac",
    "g1-tracking": lambda measured: measured["arguments"][0] == "--algo=flashsac",
}


def results(folder):
    return {file.stem: json.loads(file.read_text()) for file in folder.glob("runs/gpu-check/*.json")}


def test_with_no_gpu_it_says_so_and_fails(tmp_path):
    assert "there is no GPU" in mpstrain(program=GPU_CHECK, code=1, cwd=tmp_path).stderr


def test_a_stage_that_fails_writes_its_json_too(simulated, tmp_path):
    # Without the preloaded runtime, torch can run no kernel.
    assert "replay failed" in simulated.mpstrain("replay", program=GPU_CHECK, code=1, cwd=tmp_path).stderr
    assert "NoGpu" in results(tmp_path)["replay"]["commands"][0]["stderr"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "stage", [pytest.param(name, marks=[pytest.mark.xdist_group("warp")] * ("g1" in name)) for name in STAGES]
)
def test_every_stage_runs_to_its_end_on_the_simulated_gpu(gpu, tmp_path, stage):
    done = gpu.mpstrain("--quick", stage, program=GPU_CHECK, code=None, cwd=tmp_path)
    found = results(tmp_path)[stage]
    assert (done.returncode, found["result"]) == (0, "passed"), f"{done.stdout}{done.stderr}{found['commands']}"
    if stage in MEASURED_AS_EXPECTED:
        assert MEASURED_AS_EXPECTED[stage](found["measured"]), found["measured"]
