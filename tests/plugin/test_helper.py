"""The plugin's helper pod, against a stand-in for kubectl."""

import pytest

from kubectl_mpstrain import helper
from kubectl_mpstrain.locate import Run
from mpstrain.api.errors import MpstrainError
from mpstrain.api.status import Access, HelperPlacement, Output, Status

OUTPUT = Output(claim_name="results", path="run", access=Access(image="mps-image", run_as_user=7, fs_group=8))
RUN = Run("run", {}, Status(output=OUTPUT))


class StandInKubectl:
    def __init__(self, helper_status, other_pods=(), volume="bound"):
        self._helper_pod = {"metadata": {"name": "helper-pod"}, "status": helper_status}
        self._other_pods = other_pods
        self._claim = {"metadata": {"name": "results"}, "spec": {"volumeName": volume}}
        self.jobs = {}

    helper_image = None

    def is_denied(self, *request):
        return False

    def get_one(self, kind, name):
        return self._claim

    def get(self, kind, *names, selector=None):
        if kind == "limitranges":
            return []
        return [self._helper_pod] if selector else self._other_pods

    def create(self, manifests):
        self.jobs |= {job["metadata"]["name"]: job["spec"]["template"]["spec"] for job in manifests}

    def delete(self, kind, name, flags):
        del self.jobs[name]

    def command(self, *words):
        return list(words)


def pod_with_claim(node, phase):
    volumes = [{"persistentVolumeClaim": {"claimName": "results"}}]
    return {"spec": {"nodeName": node, "volumes": volumes}, "status": {"phase": phase}}


def test_a_reader_mounts_read_only_on_the_node_that_has_the_volume():
    kubectl = StandInKubectl({"phase": "Running"}, [pod_with_claim("old", "Failed"), pod_with_claim("now", "Running")])
    with helper.helper(kubectl, RUN) as command:
        (pod,) = kubectl.jobs.values()
    assert command[:5] == ["exec", "--stdin", "--container=helper", "helper-pod", "--"]
    assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "results", "readOnly": True}
    (term,) = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert (term["matchFields"][0]["values"], kubectl.jobs) == (["now"], {})


def test_a_writer_is_placed_as_the_trainer_will_be_and_writes_as_its_user():
    kubectl = StandInKubectl({"phase": "Running"}, volume=None)
    with helper.helper(kubectl, RUN, [HelperPlacement(node_selector={"zone": "a"})]):
        (pod,) = kubectl.jobs.values()
    assert (pod["nodeSelector"], pod["tolerations"], "affinity" in pod) == ({"zone": "a"}, [], False)
    assert (pod["securityContext"]["runAsUser"], pod["volumes"][0]["persistentVolumeClaim"]["readOnly"]) == (7, False)


def test_a_reader_never_binds_a_claim():
    kubectl = StandInKubectl({"phase": "Running"}, volume=None)
    with pytest.raises(MpstrainError, match="written nothing yet"), helper.helper(kubectl, RUN):
        pass


@pytest.mark.parametrize(
    "status",
    [
        {"conditions": [{"type": "PodScheduled", "status": "False", "message": "the cause"}]},
        {"containerStatuses": [{"name": "helper", "state": {"waiting": {"message": "the cause"}}}]},
    ],
)
def test_a_helper_that_does_not_start_says_why_and_is_removed(status, monkeypatch):
    monkeypatch.setattr(helper, "_START_TIMEOUT_S", -1)
    kubectl = StandInKubectl(status)
    with pytest.raises(MpstrainError, match=r"did not start.*the cause"), helper.helper(kubectl, RUN):
        pass
    assert kubectl.jobs == {}
