"""The rules of GKE and OpenShift, played by stand-ins, with the values that docs/production.md gives for each."""

import json

import pytest
import yaml

from mpstrain.api.spec import parse_resource
from mpstrain_operator.manifests import workload
from mpstrain_operator.manifests.placement import GpuAccess
from mpstrain_operator.objects import DRA_VERSIONS
from tests.cluster import admission
from tests.cluster.lab import needs_dra, run, tiny, verdict
from tests.operator.world import SETTINGS, resource
from tests.testbed.cluster import CHART, RUNTIME_CLASS, SYSTEM

pytestmark = pytest.mark.cluster

ASSIGNED_UID = 1000680000


@pytest.fixture
def gke(without_dra, cluster):
    """Only a container that requests a GPU sees one, and there is no RuntimeClass."""
    cluster.apply(RUNTIME_CLASS, verb="delete")


def test_on_gke_the_default_values_prove_mps_and_autopilot_needs_two_values(gke, reinstalled, lab):
    lab.apply(run("standard", probeOnly=True))
    ended = lab.until("standard", phase="Succeeded", allocation="inContainer")
    assert verdict(ended, "MpsValidated")[0] == "True"
    with admission.autopilot(lab):
        lab.apply(run("refused", probeOnly=True))
        assert "Autopilot" in lab.until("refused", reason="PodRefused")["status"]["message"]
        reinstalled.install("platform.affinityRules=false")
        lab.apply(run("any-kind", probeOnly=True))
        assert "a GPU's kind" in lab.until("any-kind", reason="PodRefused")["status"]["message"]
        reinstalled.install(
            "platform.affinityRules=false", r"runDefaults.nodeSelector.cloud\.google\.com/gke-accelerator=l4"
        )
        reinstalled.kubectl("label", "nodes", "--all", "cloud.google.com/gke-accelerator=l4")
        try:
            lab.apply(run("autopilot", probeOnly=True))
            assert verdict(lab.until("autopilot", phase="Succeeded"), "MpsValidated")[0] == "True"
        finally:
            reinstalled.kubectl("label", "nodes", "--all", "cloud.google.com/gke-accelerator-")


@needs_dra
def test_on_openshift_the_operator_a_run_and_the_plugin_take_the_assigned_uid(without_dra, reinstalled, lab, tmp_path):
    with admission.openshift(lab, ASSIGNED_UID, [SYSTEM]):
        lab.apply(run("refused", probeOnly=True))
        assert "outside the namespace's range" in lab.until("refused", reason="PodRefused")["status"]["message"]
        reinstalled.install("platform.assignedUserIds=true")
        lab.apply(tiny("trains", device="cuda"))
        ended = lab.until("trains", phase="Succeeded", allocation="devicePlugin")
        assert verdict(ended, "MpsValidated")[0] == "True"
        assert (lab.cluster.results(ended) / "run_summary.json").stat().st_uid == ASSIGNED_UID
        lab.plugin("fetch", "trains", "-o", tmp_path)
        assert len(list(tmp_path.glob("*/run_summary.json"))) == 1


def test_the_chart_finds_openshift_by_itself(cluster):
    def operator_of(*flags):
        text = cluster.helm("template", "mpstrain", CHART, "--set=image.registry=x", *flags).stdout
        objects = {found["kind"]: found for found in yaml.safe_load_all(text) if found}
        platform = json.loads(objects["ConfigMap"]["data"]["settings.json"])["platform"]
        return objects["Deployment"]["spec"]["template"]["spec"]["securityContext"].get("runAsUser"), platform

    plain = (65532, {"assignedUserIds": False, "affinityRules": True})
    openshift = "--api-versions=security.openshift.io/v1"
    assert operator_of(openshift) == (None, {"assignedUserIds": True, "affinityRules": True})
    assert operator_of() == operator_of(openshift, "--set=platform.assignedUserIds=false") == plain


@needs_dra
@pytest.mark.parametrize("version", DRA_VERSIONS)
def test_the_gpu_claim_means_the_same_in_each_version_of_dra(lab, version):
    document = resource(probeOnly=True)
    document["metadata"]["namespace"] = lab.namespace
    (template,) = workload.claims(document, parse_resource(document).spec, SETTINGS, GpuAccess("dra", None, version))
    del template["metadata"]["ownerReferences"]
    lab.apply(template, verb="create")
    (stored,) = lab.items("resourceclaimtemplates.v1.resource.k8s.io")
    wanted = {"deviceClassName": "gpu.nvidia.com", "allocationMode": "ExactCount", "count": 1}
    assert (template["apiVersion"], stored["spec"]["spec"]["devices"]["requests"][0]["exactly"]) == (version, wanted)
