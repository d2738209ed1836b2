import json
import sys

from tests.programs import mpstrain

GPU_CHECK = (sys.executable, "-m", "tests.gpu")


def test_with_no_gpu_it_says_so_and_fails(tmp_path):
    assert "there is no GPU" in mpstrain(program=GPU_CHECK, code=1, cwd=tmp_path).stderr


def test_a_stage_writes_its_json_whether_it_passes_or_not(simulated, tmp_path):
    # The simulated GPU passes the probe, and can run no kernel.
    assert "sharing failed" in simulated.mpstrain("probe", "sharing", program=GPU_CHECK, code=1, cwd=tmp_path).stderr
    probe, sharing = (
        json.loads((tmp_path / f"runs/gpu-check/{name}.json").read_text()) for name in ("probe", "sharing")
    )
    assert (probe["result"], sharing["result"]) == ("passed", "failed")
    assert "Simulated GPU" in probe["gpu"]
    assert "ACTIVE\n" in probe["measured"]["replies"].values()
    assert "NoGpu" in sharing["commands"][0]["stderr"]
