import json
import sys
import time
import zipfile
from types import SimpleNamespace

import pytest

from tests.gpu import offline
from tests.gpu.stage import Stage
from tests.gpu.stages import STAGES
from tests.programs import mpstrain

GPU_CHECK = (sys.executable, "-m", "tests.gpu")
MEASURED_AS_EXPECTED = {
    "probe": lambda measured: "ACTIVE\n" in measured["replies"].values(),
    "sharing": lambda measured: {run["processes_left"] for run in measured["runs"]} == {0},
    # Five iterations teach no robot to walk, and the bar must see that.
    "g1-learns": lambda measured: measured["walk"]["misses"] and measured["seconds_from_cold"] > 0,
    "g1-pack": lambda measured: measured["seed-101"]["misses"] and measured["seed-102"]["misses"],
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


def test_a_command_that_will_not_stop_is_killed_and_no_other_is_started(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.gpu.stage._STOP_S", 0.1)
    late, deaf = Stage(tmp_path / "stage", quick=False), tmp_path / "deaf"
    # The stage's time runs out once the command has stopped listening to SIGTERM.
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 600 * deaf.exists())
    monkeypatch.setattr("tests.gpu.stage.time", clock)
    assert late.run("sh", "-c", f"trap '' TERM; touch {deaf}; sleep 20") is None
    assert late.run("true") is None
    assert [command["exit"] for command in late.record()["commands"]] == [-9, None]


def test_the_pieces_of_a_pack_give_its_wheels_to_every_process_and_a_bad_piece_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wheel = tmp_path / "lacking-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("lacking.py", f"print(len('{'x' * 9000}'))")
    pieces = offline.pack([wheel], "{}.{}".format(*sys.version_info), piece_bytes=4096)
    assert max(piece.stat().st_size for piece in pieces) == 4096

    def use(code):
        script = "from tests.gpu.offline import *; unpack(); import lacking; os.system(f'{sys.executable} -m lacking')"
        return mpstrain("-c", script, program=[sys.executable], env={"XDG_CACHE_HOME": tmp_path}, code=code)

    assert use(0).stdout.split() == ["9000", "9000"]
    pieces[1].write_bytes(bytes(4096))
    assert "are damaged" in use(1).stderr
    pieces[1].unlink()
    assert f"lacks {pieces[1]}." in use(1).stderr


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
