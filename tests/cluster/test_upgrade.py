"""An upgrade from each release, whose own chart, operator and trainer are taken from the repository's history."""

import json
import shutil

import pytest

from mpstrain.api.spec import RECORD_ANNOTATION
from tests import releases
from tests.cluster.lab import has_checkpoint, tiny
from tests.cluster.operators import Operators
from tests.programs import summary
from tests.testbed.cluster import SYSTEM

pytestmark = [pytest.mark.cluster, pytest.mark.history]


@pytest.mark.parametrize("commit", [releases.FIRST, releases.SECOND])
def test_an_upgrade_keeps_a_finished_runs_status_and_another_run_training(commit, reinstalled, lab, tmp_path):
    cluster, release, is_first = reinstalled, releases.unpack(tmp_path, commit), commit == releases.FIRST
    cluster.helm("uninstall", "mpstrain", "-n", SYSTEM, "--wait")
    cluster.kubectl("delete", "crd", "cudampstrainings.mpstrain.dev")
    # That release's images are not at hand. So its operator runs as a process, and its trainer comes from a zip file.
    cluster.install("operator.nodeSelector.no=node", chart=release / "charts/mpstrain", wait=False)
    cluster.kubectl("wait", "--for=condition=Established", "crd/cudampstrainings.mpstrain.dev")
    trainer = shutil.make_archive(tmp_path / "trainer", "zip", release / "trainer")
    lab.kubectl("create", "configmap", "release", f"--from-file={trainer}")
    pod = {
        "env": [{"name": "PYTHONPATH", "value": "/release/trainer.zip"}],
        "mounts": [{"configMapName": "release", "mountPath": "/release"}],
    }
    with Operators(lab, tmp_path, relayed=False, release=release) as operators:
        operators.keep(1)
        lab.apply(tiny("old", {"algo.save_interval": 200}, iterations=10**6, pod=pod))
        lab.apply(tiny("done", pod=pod))
        done = lab.until("done", phase="Succeeded")["status"]
        before = lab.until("old", has_checkpoint)["status"]
    assert ("resourceUid" not in before) == is_first, "that release wrote this status"

    cluster.install()
    reached = lab.get("cmt", "old")["status"]["progress"]["iteration"]
    after = lab.until("old", lambda status: status["progress"]["iteration"] > reached, reason="TrainerStarted")
    assert [after["status"][part] for part in ("job", "pod")] == [before[part] for part in ("job", "pod")]
    assert "restoreTime" not in after["status"]
    assert lab.get("cmt", "done")["status"] == done
    lab.plugin("suspend", "old")
    suspended = lab.until("old", phase="Suspended")
    assert RECORD_ANNOTATION in suspended["metadata"]["annotations"]
    results, saved = cluster.results(suspended), suspended["status"]["progress"]["iteration"]
    assert json.loads((results / "run_config.json").read_text())["mpstrain_version"] == "0.1.0"

    lab.kubectl("delete", "job", "old")
    lab.until("old", reason="JobDeleted")
    newer = lab.plugin("retry", "old", "pod.env=[]", f"iterations={saved + 10}").stdout.strip()
    found = summary(cluster.results(lab.until(newer, phase="Succeeded")))
    assert (found["resumed_from_iteration"], found["replay_refilled"]) == (saved, False)
