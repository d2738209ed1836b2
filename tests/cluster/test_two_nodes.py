"""Storage on a cluster whose second node has no GPU, and disks that the first cannot reach."""

import json
import shutil
import subprocess

import pytest

from tests.cluster.lab import has_checkpoint, tiny, verdict
from tests.programs import summary
from tests.testbed.cluster import manifest
from tests.testbed.commands import wait_until
from tests.testbed.demo import EXAMPLES
from tests.testbed.node import layout

pytestmark = pytest.mark.cluster

ON_SECOND = {"nodeSelector": {"kubernetes.io/hostname": layout.SECOND.name}}
# Left to itself, the scheduler then gives any pod that needs no GPU to the second node.
PREFER_SECOND = {
    "affinity": {
        "nodeAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [
                {
                    "weight": 100,
                    "preference": {
                        "matchFields": [{"key": "metadata.name", "operator": "In", "values": [layout.SECOND.name]}]
                    },
                }
            ]
        }
    }
}


@pytest.fixture(scope="module", autouse=True)
def second_node(cluster):
    with cluster.second_node():
        yield


def submission(tmp_path, document, *words):
    (tmp_path / "run.json").write_text(json.dumps(document))
    return "submit", "-f", tmp_path / "run.json", *words, "--json"


def code(tmp_path):
    return "--code", shutil.copytree(EXAMPLES / "reach", tmp_path / "code")


def node_of_claim(lab, run_object):
    volume = lab.get("pvc", run_object["status"]["output"]["claimName"])["spec"]["volumeName"]
    return lab.get("pv", volume)["metadata"]["labels"]["kubernetes.io/hostname"]


@pytest.mark.parametrize("allocation", ["as installed", "device plugin"])
def test_code_goes_to_a_disk_of_a_gpu_node_and_needs_no_free_gpu(lab, tmp_path, request, allocation):
    if allocation == "device plugin":
        request.getfixturevalue("without_dra")
    no_gpu = {"requests.nvidia.com/gpu": 0, f"{layout.DRA_DRIVER}.deviceclass.resource.k8s.io/devices": 0}
    lab.apply(manifest("v1", "ResourceQuota", "no-gpu", spec={"hard": no_gpu}))
    document = tiny("own", device="cuda", pod=PREFER_SECOND)
    (name,) = json.loads(lab.plugin(*submission(tmp_path, document, *code(tmp_path))).stdout)["names"]
    waiting = lab.until(name, reason="QuotaExceeded")
    assert (node_of_claim(lab, waiting), "uploadPlacements" in waiting["status"]) == (layout.NAME, False)


def test_with_no_gpu_node_to_be_had_the_upload_waits_for_one_and_binds_nothing(lab, tmp_path):
    words = submission(tmp_path, tiny("own", device="cuda", pod=PREFER_SECOND), *code(tmp_path))
    command = ["kubectl", "mpstrain", *map(str, words), "-n", lab.namespace]

    def helper_asks_for_a_gpu():
        resources = (pod["spec"]["containers"][0]["resources"] for pod in lab.items("pods"))
        return any("claims" in asked or "nvidia.com/gpu" in asked["limits"] for asked in resources)

    lab.cluster.kubectl("cordon", layout.NAME)
    with subprocess.Popen(command, env=lab.cluster.environment, stdout=subprocess.PIPE, text=True) as submit:
        try:
            wait_until(helper_asks_for_a_gpu, "the helper's last placement")
            assert [claim["status"]["phase"] for claim in lab.items("pvc")] == ["Pending"]
            assert (
                "written nothing yet" in lab.plugin("fetch", "-l", "mpstrain.dev/sweep", "-o", tmp_path, code=1).stderr
            )
        finally:
            lab.cluster.kubectl("uncordon", layout.NAME)
        (name,) = json.loads(submit.communicate(timeout=120)[0])["names"]
    assert verdict(lab.until(name, phase="Succeeded"), "MpsValidated")[0] == "True"


def test_a_sweep_on_both_nodes_starts_from_a_run_whose_disk_only_one_can_reach(lab, tmp_path):
    lab.apply(tiny("source", pod=ON_SECOND))
    source = lab.until("source", phase="Succeeded")
    document = tiny("tuned", iterations=30, pod=PREFER_SECOND)
    words = submission(tmp_path, document, "--from=source", "--whole-state", "--sweep=device=cpu,cuda")
    ended = [lab.until(name, phase="Succeeded") for name in json.loads(lab.plugin(*words).stdout)["names"]]
    assert [node_of_claim(lab, found) for found in (source, *ended)] == [layout.SECOND.name] * 2 + [layout.NAME]
    for found in ended:
        result = summary(lab.cluster.results(found))
        assert (result["resumed_from_iteration"], result["replay_refilled"]) == (25, False)


def test_a_run_gets_no_gpu_while_the_claim_that_it_starts_from_is_in_use_on_another_node(lab):
    # This volume stands for a cloud disk, which any node can attach, but only one at a time.
    lab.add_disk("disk")
    lab.apply(tiny("source", iterations=10**6, storage={"claimName": "disk"}, pod=ON_SECOND))
    path = lab.until("source", lambda status: status.get("progress"))["status"]["output"]["path"]
    lab.apply(tiny("tuned", device="cuda", initFrom={"claimName": "disk", "path": path, "weightsOnly": True}))
    waiting = lab.until("tuned", lambda status: "pod affinity" in status["message"])["status"]
    assert "node" not in waiting["pod"]
    lab.patch("source", suspend=True)
    assert lab.until("tuned", phase="Succeeded")["status"]["pod"]["node"] == layout.NAME


def test_a_run_on_a_dead_node_says_so_and_the_remedy_that_it_names_moves_it(lab):
    """This comes last, since the second node does not come back."""
    lab.add_disk("disk")
    lab.apply(
        tiny("orphan", {"algo.save_interval": 200}, iterations=10**6, storage={"claimName": "disk"}, pod=PREFER_SECOND)
    )
    assert lab.until("orphan", has_checkpoint)["status"]["pod"]["node"] == layout.SECOND.name
    lab.cluster.cut_power_of_second_node()
    lost = lab.until("orphan", phase="Pending", reason="NodeLost")["status"]

    remedy = lost["message"].rpartition(": kubectl ")[2]
    assert "out-of-service" in remedy
    lab.cluster.kubectl(*remedy.split())
    beyond = lost["progress"]["iteration"] + 200
    moved = lab.until("orphan", lambda status: status["progress"]["iteration"] > beyond, reason="TrainerStarted")
    assert (moved["status"]["pod"]["node"], moved["status"]["retries"]) == (layout.NAME, 0)
    assert "resuming from" in lab.plugin("logs", "orphan").stdout
