"""Kueue itself is not installed: these tests make the writes that it documents."""

import subprocess
import time

import pytest

from mpstrain.api.spec import QUEUE_LABEL
from tests.cluster import admission
from tests.cluster.lab import needs_dra, refused, tiny, verdict
from tests.testbed.cluster import manifest
from tests.testbed.commands import wait_until

pytestmark = pytest.mark.cluster


@pytest.fixture
def workloads(cluster):
    """A stand-in for Kueue's definition of a Workload, in the older of its two versions."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "kueue.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "Workload", "plural": "workloads"},
        "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}],
    }
    definition = manifest("apiextensions.k8s.io/v1", "CustomResourceDefinition", "workloads.kueue.x-k8s.io", spec=spec)
    cluster.apply(definition)
    cluster.kubectl("wait", "--for=condition=Established", "crd/workloads.kueue.x-k8s.io")
    yield
    cluster.apply(definition, verb="delete")


def test_a_queued_run_quotes_its_workload_and_is_admitted_and_preempted(lab, workloads):
    lab.apply(refused("queued", {QUEUE_LABEL: "robots"}))
    status = lab.until("queued", phase="Queued")["status"]
    assert "robots" in status["message"]
    assert lab.get("job", "queued")["metadata"]["labels"][QUEUE_LABEL] == "robots"
    unmapped = {"type": "QuotaReserved", "status": "False", "reason": "Inadmissible", "message": "class not mapped"}
    labels = {"kueue.x-k8s.io/job-uid": status["job"]["uid"]}
    lab.apply(manifest("kueue.x-k8s.io/v1beta1", "Workload", "job-queued", labels, status={"conditions": [unmapped]}))
    lab.until("queued", lambda status: status["message"].endswith("Inadmissible: class not mapped"))

    lab.patch("queued", "job", suspend=False, template={"spec": {"nodeSelector": {"flavor": "absent"}}})
    lab.until("queued", reason="Unschedulable")
    lab.patch("queued", suspend=True)
    lab.until("queued", lambda status: verdict({"status": status}, "Suspended") == ("False", "ManagedByQueue"))
    assert lab.get("job", "queued")["spec"]["suspend"] is False
    lab.patch("queued", "job", suspend=True)
    lab.until("queued", phase="Queued")
    lab.kubectl("patch", "job/queued", "--subresource=status", "--type=merge", "-p", '{"status": {"startTime": null}}')
    lab.patch("queued", "job", suspend=False, template={"spec": {"nodeSelector": None}})
    assert lab.until("queued", phase="Failed", reason="InvalidConfig")["status"]["retries"] == 0


@needs_dra
def test_where_every_job_is_suspended_the_operator_does_not_fight_and_the_helper_joins_a_queue(lab, tmp_path):
    lab.apply(tiny("done"))
    claim = lab.until("done", phase="Succeeded")["status"]["output"]["claimName"]
    with admission.suspending_every_job(lab):
        lab.apply(refused("held"))
        assert QUEUE_LABEL in lab.until("held", phase="Queued")["status"]["message"]
        assert QUEUE_LABEL in lab.plugin("fetch", "done", "-o", tmp_path, code=1).stderr

        lab.kubectl("label", "pvc", claim, f"{QUEUE_LABEL}=robots")
        command = ["kubectl", "mpstrain", "fetch", "done", "-o", tmp_path, "-n", lab.namespace]
        with subprocess.Popen(command, env=lab.cluster.environment, stderr=subprocess.PIPE, text=True) as fetch:
            try:
                (helper,) = wait_until(lambda: lab.items("jobs", "-l", f"{QUEUE_LABEL}=robots"), "the helper's label")
                time.sleep(1)
                lab.patch(helper["metadata"]["name"], "job", suspend=False)
                assert "waiting for Kueue" in fetch.communicate(timeout=120)[1]
            finally:
                fetch.terminate()
    assert (fetch.returncode, len(list(tmp_path.glob("*/run_summary.json")))) == (0, 1)
    assert lab.get("job", "held")["metadata"]["generation"] == 1
