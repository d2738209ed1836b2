"""Runs a short-lived helper pod, because files can reach a claim, or leave it, only through a pod that mounts it."""

import inspect
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kubectl_mpstrain import remote
from kubectl_mpstrain.client import Kubectl, Object, failure
from kubectl_mpstrain.helper_job import CONTAINER, HELPER_LABEL, helper_job
from mpstrain.contract.resource.pod import PodOptions
from mpstrain.contract.resource.status import Output

_START_TIMEOUT_S = 300
_RUN_REMOTE = ("python", "-c", inspect.getsource(remote))


@contextmanager
def helper(kubectl: Kubectl, output: Output, writer_near: PodOptions | None = None) -> Iterator[list[str]]:
    """Starts the pod, and yields the start of a command line that calls a function of `remote` in it.

    The claim is mounted read-only unless `writer_near` gives the trainer's pod options. The first pod to use a new
    volume decides its zone, so a helper that writes is placed as the trainer will be.
    """
    if not (output.access and output.claim_name):
        raise failure(f"{output.path} has ephemeral storage, so there is no claim to reach.")
    name, placement = f"mpstrain-helper-{secrets.token_hex(4)}", writer_near or PodOptions()
    job = helper_job(
        name,
        [*_RUN_REMOTE, "idle"],
        output.claim_name,
        output.access,
        read_only=writer_near is None,
        node_selector=placement.node_selector,
        affinity=_affinity_to_attached_node(kubectl, output.claim_name) or placement.affinity,
    )
    try:
        kubectl.create([job])
        pod_name = _wait_for_pod(kubectl, name)
        yield kubectl.command("exec", "--stdin", f"--container={CONTAINER}", pod_name, "--", *_RUN_REMOTE)
    finally:
        kubectl.delete("jobs", name, flags=("--cascade=foreground", "--timeout=2m"))


def _affinity_to_attached_node(kubectl: Kubectl, claim: str) -> Object | None:
    """Selects the node where a pod is using the claim, if any, since most volumes attach to one node at a time."""
    for pod in kubectl.get("pods"):
        claims = [volume.get("persistentVolumeClaim", {}).get("claimName") for volume in pod["spec"].get("volumes", ())]
        node = pod["spec"].get("nodeName")
        if claim in claims and node and _phase(pod) not in ("Succeeded", "Failed"):
            term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
            return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    return None


def _wait_for_pod(kubectl: Kubectl, job_name: str) -> str:
    """Returns the name of the Job's pod once it is running."""
    deadline = time.monotonic() + _START_TIMEOUT_S
    while True:
        pods = kubectl.get("pods", selector=f"{HELPER_LABEL}={job_name}")
        if pods and _phase(pods[0]) == "Running":
            return str(pods[0]["metadata"]["name"])
        if not pods and (refusals := _refusals(kubectl, job_name)):
            raise failure(f"the cluster refused the helper pod: {refusals}")
        if time.monotonic() > deadline:
            cause = _cause_of_wait(pods[0]) if pods else "its Job made no pod"
            raise failure(f"the helper pod did not start in {_START_TIMEOUT_S} s: {cause}")
        time.sleep(0.3)


def _phase(pod: Object) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def _cause_of_wait(pod: Object) -> str:
    """Quotes what the kubelet or the scheduler says about a pod that has not started."""
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if message := container.get("state", {}).get("waiting", {}).get("message"):
            return f"container {container['name']}, image {container.get('image')}: {message}"
    for condition in status.get("conditions", ()):
        if (condition["type"], condition["status"]) == ("PodScheduled", "False"):
            return str(condition.get("message", ""))
    return f"pod {pod['metadata']['name']} is starting"


def _refusals(kubectl: Kubectl, job_name: str) -> str:
    """Returns why the Job could not create its pod, which a quota or Pod Security tells only in events."""
    about = f"--field-selector=involvedObject.name={job_name},reason=FailedCreate"
    return kubectl.run("get", "events", about, "--output=jsonpath={.items[*].message}")
