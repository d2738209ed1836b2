"""Runs that are restored from a backup, and claims that are lost without one."""

import json
import shutil

import pytest

from tests.cluster import backups
from tests.cluster.lab import has_checkpoint, new_lab, tiny, verdict
from tests.programs import summary
from tests.testbed.cluster import SYSTEM
from tests.testbed.commands import wait_until

pytestmark = pytest.mark.cluster

OWN_TASK = "from mpstrain.tasks.pendulum import Pendulum as Task\n"


def lose_everything(lab):
    lab.kubectl("delete", "cmt", "--all", "--cascade=foreground")
    lab.kubectl("delete", "pvc", "--all")


def test_after_a_restore_a_finished_run_stays_finished_and_another_goes_on_with_its_code(lab, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/shipped.py").write_text(OWN_TASK)
    (tmp_path / "run.json").write_text(json.dumps(tiny("long", task="shipped:Task", iterations=10**6)))
    original = tiny("done", device="cuda")
    lab.kubectl("apply", "--server-side", "-f-", input=json.dumps(original))
    long = lab.plugin("submit", "-f", tmp_path / "run.json", "--code", tmp_path / "code").stdout.strip()
    lab.until(long, lambda status: status.get("progress", {}).get("iteration"))
    lab.plugin("suspend", long)
    paused = lab.until(long, has_checkpoint, phase="Suspended")["status"]
    done = lab.until("done", phase="Succeeded")["status"]
    assert done["usage"]["gpuSeconds"] > 0
    for way in ("--server-side=false", "--server-side"):
        drift = lab.kubectl("diff", way, "-f-", input=json.dumps(original), check=False)
        assert (drift.returncode, drift.stdout) == (0, "")

    runs, claims = backups.take(lab), lab.items("pvc")
    for with_status in (False, True):
        lose_everything(lab)
        for resource in runs:
            backups.restore_run(lab, resource, with_status=with_status)
        for claim in claims:
            backups.restore_claim(lab, claim)
        wait_until(lambda: "restoreTime" in lab.get("cmt", "done").get("status", {}), "the operator to notice")
        found = lab.until("done", phase="Succeeded")
        for part in ("output", "completionTime"):
            assert found["status"][part] == done[part]
        assert found["status"]["evidence"] | {"podUid": ""} == done["evidence"] | {"podUid": ""}
        assert (verdict(found, "MpsValidated")[0], "usage" in found["status"]) == ("True", False)
        restored = lab.until(long, lambda status: "restoreTime" in status, phase="Suspended")["status"]
        assert restored["output"] == paused["output"]
        assert lab.get("job", "done")["spec"]["template"]["spec"]["containers"][0]["args"][-1] == "--recall"
        assert (len(lab.items("pvc")), lab.pods(long)) == (2, [])

    lab.plugin("resume", long)
    saved = paused["progress"]["iteration"]
    lab.until(long, lambda status: status["progress"]["iteration"] > saved, reason="TrainerStarted")
    lab.plugin("suspend", long)
    assert summary(lab.cluster.results(lab.until(long, phase="Suspended")))["resumed_from_iteration"] == saved

    lab.kubectl("delete", "cmt", "done")
    bill = lab.cluster.get("-n", SYSTEM, "configmap/mpstrain-usage")["data"]
    assert sum(int(bill[key]) for key in bill if key.endswith(lab.namespace)) == done["usage"]["gpuSeconds"]
    lab.apply(original)
    afresh = lab.until("done", lambda status: "job" in status)["status"]
    assert (afresh["output"]["path"] != done["output"]["path"], "restoreTime" in afresh) == (True, False)


def test_a_copied_record_is_no_success_where_the_claim_is_missing_or_empty(lab):
    lab.apply(tiny("done"))
    lab.until("done", phase="Succeeded")
    (done,) = backups.take(lab)
    with new_lab(lab.cluster) as elsewhere:
        backups.restore_run(elsewhere, done, with_status=False)
        assert verdict(elsewhere.until("done", phase="Pending", reason="ClaimLost"), "Complete")[0] == "False"
    lab.kubectl("delete", "cmt", "done", "--cascade=foreground")
    shutil.rmtree(lab.cluster.results(done))
    backups.restore_run(lab, done, with_status=False)
    lab.until("done", phase="Failed", reason="ResultsLost")


def test_a_deleted_claim_is_announced_while_it_can_be_rescued_and_never_restarts_a_run_in_silence(lab, tmp_path):
    lab.apply(tiny("live", {"algo.save_interval": 200}, iterations=10**6))
    name = lab.until("live", has_checkpoint)["status"]["output"]["claimName"]
    empty = backups.kept(lab.get("pvc", name)) | {"metadata": {"name": name}}
    del empty["spec"]["volumeName"]
    lab.kubectl("delete", "pvc", name, "--wait=false")
    warned = lab.until("live", phase="Running", reason="ClaimDeleted")
    rescue = warned["status"]["message"].rpartition("kubectl mpstrain ")[2]
    lab.plugin(*rescue.split(), "-o", tmp_path)
    assert list(tmp_path.glob("*/checkpoints/*/replay.bin"))

    lab.patch("live", suspend=True)
    wait_until(lambda: not lab.items("pvc"), "the claim to go")
    lab.patch("live", suspend=False)
    lab.until("live", phase="Pending", reason="ClaimLost")
    lab.apply(empty)
    restarted = lab.until("live", phase="Running", reason="ProgressLost")
    assert "went on from iteration 0" in restarted["status"]["message"]
    warnings = {"ClaimDeleted", "ClaimLost", "ProgressLost"}
    wait_until(lambda: warnings <= {event["reason"] for event in lab.items("events")}, "an event for each", 30)
