"""An administrator's work: rights, upgrades and removal."""

import json
import shutil

import pytest
import yaml

from tests.cluster.lab import refused, tiny
from tests.testbed.cluster import CHART, SYSTEM
from tests.testbed.commands import TestbedError, wait_until

pytestmark = pytest.mark.cluster

OPERATOR = f"system:serviceaccount:{SYSTEM}:mpstrain"


def can(cluster, who, namespace, request):
    return (
        cluster.kubectl("auth", "can-i", *request.split(), f"--as={who}", "-n", namespace, check=False).returncode == 0
    )


def test_the_operator_cannot_read_secrets_or_exec_and_users_cannot_write_evidence(lab):
    assert can(lab.cluster, OPERATOR, lab.namespace, "create jobs")
    for request in (
        "get secrets",
        "list secrets",
        "create pods --subresource=exec",
        "get pods --subresource=log",
        "create pods",
        "create rolebindings",
        "delete pvc",
    ):
        assert not can(lab.cluster, OPERATOR, lab.namespace, request), request
    for role in ("view", "edit"):
        lab.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
        rights = [
            can(lab.cluster, role, lab.namespace, r)
            for r in ("list cmt", "create cmt", "patch cmt --subresource=status")
        ]
        assert rights == [True, role == "edit", False]


def test_the_operator_serves_its_metrics_only_to_who_may_read_its_pod(lab):
    lab.apply(refused("counted", suspend=True))
    lab.until("counted", phase="Suspended")
    (pod,) = lab.cluster.items("pods", "-n", SYSTEM, "-l", "app.kubernetes.io/name=mpstrain-operator")
    path = f"/api/v1/namespaces/{SYSTEM}/pods/{pod['metadata']['name']}:8080/proxy/metrics"
    for query in ("", "?token=guess"):
        assert "logged in" in lab.cluster.kubectl("get", "--raw", path + query, check=False).stderr
    text = lab.cluster.kubectl("get", "--raw", f"{path}?token={pod['metadata']['uid']}").stdout
    assert "mpstrain_operator_watches_healthy 1.0" in text
    assert 'mpstrain_operator_runs{phase="Suspended"} 1.0' in text


def test_the_values_reach_the_manifests_and_a_bad_one_is_refused(cluster):
    def render(*settings):
        return cluster.helm("template", "mpstrain", CHART, *(f"--set={setting}" for setting in settings), check=False)

    digest = "sha256:" + "a" * 64
    extras = ("podMonitor.enabled=true", "networkPolicy.enabled=true", "operator.namespaces={a,b}", "crd.install=false")
    text = render("image.registry=registry.invalid/team", f"image.trainer.digest={digest}", *extras).stdout
    kinds = [document["kind"] for document in yaml.safe_load_all(text) if document]
    assert [kinds.count(kind) for kind in ("PodMonitor", "NetworkPolicy", "CustomResourceDefinition")] == [2, 3, 0]
    assert f"registry.invalid/team/mpstrain-trainer@{digest}" in text
    assert "set image.registry" in render().stderr
    for bad in ("gpu.allocation=shared", "gpu.alocation=dra", "runDefaults.runAsUser=0"):
        assert "schema" in render("image.registry=x", bad).stderr


def test_a_typo_in_a_default_is_refused_by_the_upgrade_and_not_by_the_operator(cluster):
    for typo in ("tolerations[0].efect=NoSchedule", "tolerations[0].operator=exists", "resources.limits.gpu=1"):
        with pytest.raises(TestbedError, match="schema"):
            cluster.install(f"runDefaults.{typo}")


@pytest.mark.parametrize("major", [3, 4])
def test_an_upgrade_and_a_rollback_keep_new_fields_and_touch_no_job_and_an_uninstall_blocks_nothing(
    reinstalled, lab, tmp_path, major
):
    cluster = reinstalled
    cluster.helm("uninstall", "mpstrain", "-n", SYSTEM, "--wait")
    cluster.kubectl("delete", "crd", "cudampstrainings.mpstrain.dev")
    limited = (f"operator.namespaces={{{lab.namespace}}}", "networkPolicy.enabled=true")
    cluster.install(*limited, major=major)
    assert [can(cluster, OPERATOR, namespace, "list jobs") for namespace in (lab.namespace, "default")] == [True, False]
    lab.apply(tiny("long", iterations=10**6))
    before = lab.until("long", phase="Running")["status"]["pod"]

    newer = shutil.copytree(CHART, tmp_path / "chart")
    definition, *policy = yaml.safe_load_all((newer / "crd.yaml").read_text())
    parts = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    for part in (parts["status"], parts["spec"]["properties"]["pod"]):
        part["properties"]["later"] = {"type": "string"}
    policy = json.loads(json.dumps(policy).replace("'shmSize'", "'shmSize', 'later'"))
    (newer / "crd.yaml").write_text(yaml.safe_dump_all([definition, *policy]))
    defaults = (
        "runDefaults.queueName=robots",
        "runDefaults.nodeSelector.pool=gpu",
        "runDefaults.priorityClassName=low",
    )
    cluster.install(*limited, *defaults, major=major, chart=newer)
    lab.apply(refused("new"))
    assert "robots" in lab.until("new", phase="Queued")["status"]["message"]
    template = lab.get("job", "new")["spec"]["template"]["spec"]
    assert (template["nodeSelector"], template["priorityClassName"]) == ({"pool": "gpu"}, "low")
    lab.kubectl("patch", "cmt/long", "--subresource=status", "--type=merge", "-p", '{"status": {"later": "kept"}}')
    lab.apply(refused("newer", pod={"later": "kept"}))

    cluster.helm("rollback", "mpstrain", "-n", SYSTEM, "--wait", major=major)
    assert "later" not in json.dumps(cluster.get("crd/cudampstrainings.mpstrain.dev")["spec"]).split('"')
    lab.patch("newer", suspend=True)
    assert lab.get("cmt", "newer")["spec"]["pod"]["later"] == "kept"
    assert "unknown field spec.pod.later" in cluster.apply(refused("typo", pod={"later": "x"}), check=False).stderr
    done = lab.get("cmt", "long")["status"].get("progress", {}).get("iteration", 0)
    after = lab.until("long", lambda status: status.get("progress", {}).get("iteration", 0) > done)["status"]
    assert (after["later"], after["pod"], lab.get("job", "long")["metadata"]["generation"]) == ("kept", before, 1)

    cluster.helm("uninstall", "mpstrain", "-n", SYSTEM, major=major)
    assert lab.get("cmt", "long"), "an uninstall keeps the runs"
    cluster.kubectl("delete", "namespace", lab.namespace, "--wait=false")
    wait_until(lambda: not cluster.get("namespace", lab.namespace), "the namespace to go")
    cluster.kubectl("delete", "crd", "cudampstrainings.mpstrain.dev")
