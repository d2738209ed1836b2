"""`mpstrain train --recall`, on runs that a release stored."""

import json
import shutil

import pytest

from mpstrain.run import layout, records
from mpstrain.run.pack import read
from tests.programs import mpstrain, summary
from tests.testbed.cache import REPOSITORY

FORMATS = REPOSITORY / "tests/formats"


def recall(directory, words, code):
    report = directory.with_name("report")
    mpstrain("train", *words, f"training.log_dir={directory}", "--recall", f"--report-file={report}", code=code)
    return json.loads(report.read_text())


@pytest.mark.slow
def test_a_pack_is_recalled_with_each_member(tmp_path):
    pack = shutil.copytree(FORMATS / "2/pack", tmp_path / "pack")
    mpstrain("train", "--resume", pack)
    words = [f"--member={json.dumps(member)}" for member in json.loads((pack / layout.MEMBERS).read_text())["members"]]
    rows = recall(pack, words, 0)["members"]
    assert {row[0]: row[-1] for row in rows} == {
        name: summary(pack / name)["policy_sha256"] for name in read(pack).requests()
    }


@pytest.mark.parametrize(
    ("version", "harm"), [(1, None), *((2, harm) for harm in (None, "emptied", "no policy", "a weight", "a seed"))]
)
def test_only_whole_results_of_the_same_settings_are_a_success(tmp_path, version, harm):
    run = shutil.copytree(FORMATS / f"{version}/run", tmp_path / "run")
    request, stored = records.read_config(run).request(), summary(run)
    request = request.with_keys({"algo.seed": 999} if harm == "a seed" else {})
    policy = layout.checkpoints(run)[0] / layout.POLICY
    if harm == "emptied":
        shutil.rmtree(run)
    elif harm == "no policy":
        policy.unlink()
    elif harm == "a weight":
        content = bytearray(policy.read_bytes())
        start = 8 + int.from_bytes(content[:8], "little")
        tensors = json.loads(content[8:start])
        content[start + next(tensors[name]["data_offsets"][0] for name in tensors if "weight" in name)] ^= 1
        policy.write_bytes(content)
    report = recall(run, [word for word in request.argv() if "log_dir" not in word], 2 if harm else 0)
    if harm:
        assert (report["error"]["reason"], "policy_sha256" in report) == ("ResultsLost", False)
    else:
        assert (report["state"], report["policy_sha256"]) == ("completed", stored["policy_sha256"])
