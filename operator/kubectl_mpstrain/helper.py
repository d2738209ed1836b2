"""Runs a short-lived helper pod, because files can reach a claim, or leave it, only through a pod that mounts it."""

import inspect
import logging
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from kubectl_mpstrain import remote
from kubectl_mpstrain.client import Kubectl, Object, failure
from kubectl_mpstrain.helper_job import CONTAINER, HELPER_LABEL, helper_job
from mpstrain.contract.resource.spec import QUEUE_LABEL
from mpstrain.contract.resource.status import HelperPlacement, Output

log = logging.getLogger("mpstrain.kubectl")

# This allows for a new node's start. Time in a queue does not count.
_START_TIMEOUT_S = 600
# After this long without a node, the next placement is tried. A volume that is still being made needs some of it.
_PATIENCE_S = 15
_RUN_REMOTE = ("python", "-c", inspect.getsource(remote))
# A volume that has its place may be within reach of tainted or cordoned nodes alone.
_ANY_NODE = [{"operator": "Exists", "effect": "NoSchedule"}]


@contextmanager
def helper(
    kubectl: Kubectl, output: Output, writer_placements: Sequence[HelperPlacement] = (), queue: str | None = None
) -> Iterator[list[str]]:
    """Starts the pod, and yields the start of a command line that calls a function of `remote` in it.

    The claim is mounted read-only unless `writer_placements` says where a pod may bind it. `queue` is the run's Kueue
    queue, if the claim does not carry its label.
    """
    if not (output.access and output.claim_name):
        raise failure(f"{output.path} has ephemeral storage, so there is no claim to reach.")
    claim = next(iter(kubectl.get("pvc", output.claim_name)), None)
    if claim is None:
        raise failure(f"the claim {output.claim_name} does not exist. Was it deleted?")
    queue = queue or claim["metadata"].get("labels", {}).get(QUEUE_LABEL)
    placements = _placements(kubectl, claim, writer_placements)
    for placement in placements:
        name, is_last = f"mpstrain-helper-{secrets.token_hex(4)}", placement is placements[-1]
        command = [*_RUN_REMOTE, "idle"]
        job = helper_job(name, command, output.claim_name, output.access, placement, read_only=not writer_placements)
        with ExitStack() as cleanup:
            cleanup.callback(kubectl.delete, "jobs", name, flags=("--cascade=foreground", "--timeout=2m"))
            kubectl.create([job])
            if pod_name := _wait_for_pod(kubectl, name, queue, is_last=is_last):
                yield kubectl.command("exec", "--stdin", f"--container={CONTAINER}", pod_name, "--", *_RUN_REMOTE)
                return
        log.info("no node that is there now suits the run, so the helper pod asks for all that the run needs")


def _placements(kubectl: Kubectl, claim: Object, for_writer: Sequence[HelperPlacement]) -> Sequence[HelperPlacement]:
    """Returns where to try the pod. Only a writer may be the first to use a claim, since that fixes its place."""
    name = claim["metadata"]["name"]
    if claim["spec"].get("volumeName"):
        return [HelperPlacement(tolerations=_ANY_NODE, affinity=_affinity_to_attached_node(kubectl, name))]
    if not for_writer:
        raise failure(f"the run has written nothing yet: its claim {name} has no volume.")
    return for_writer


def _affinity_to_attached_node(kubectl: Kubectl, claim: str) -> Object | None:
    """Selects the node where a pod is using the claim, if any, since most volumes attach to one node at a time."""
    for pod in kubectl.get("pods"):
        claims = [volume.get("persistentVolumeClaim", {}).get("claimName") for volume in pod["spec"].get("volumes", ())]
        node = pod["spec"].get("nodeName")
        if claim in claims and node and _phase(pod) not in ("Succeeded", "Failed"):
            term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
            return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    return None


def _wait_for_pod(kubectl: Kubectl, job_name: str, queue: str | None, *, is_last: bool) -> str | None:
    """Returns the name of the Job's pod once it runs, or None if it finds no node and another placement is left."""
    began, told = time.monotonic(), None
    while True:
        pod = next(iter(kubectl.get("pods", selector=f"{HELPER_LABEL}={job_name}")), None)
        if pod and _phase(pod) == "Running":
            return str(pod["metadata"]["name"])
        if pod is None and _wait_in_queue(kubectl, job_name, queue):
            began = time.monotonic()
        if pod is None and (refusals := _refusals(kubectl, job_name)):
            raise failure(f"the cluster refused the helper pod: {refusals}")
        waited, cause = time.monotonic() - began, _cause_of_wait(pod) if pod else "its Job made no pod"
        if waited > _START_TIMEOUT_S:
            raise failure(f"the helper pod did not start in {_START_TIMEOUT_S} s: {cause}")
        if waited > _PATIENCE_S and pod and _unschedulable(pod) and not is_last:
            return None
        if waited > _PATIENCE_S and cause != told:
            log.info("waiting for the helper pod: %s", told := cause)
        time.sleep(0.3)


def _wait_in_queue(kubectl: Kubectl, job_name: str, queue: str | None) -> bool:
    """Waits for as long as Kueue holds the Job back, and returns whether it did.

    The Job joins the run's queue only if it must, since it may have to wait there behind whole runs.
    """

    def held_job() -> Object | None:
        return next((job for job in kubectl.get("jobs", job_name) if job["spec"].get("suspend")), None)

    job = held_job()
    if job is None:
        return False
    if assigned := job["metadata"]["labels"].get(QUEUE_LABEL):
        queue = assigned
    elif queue:
        kubectl.run("label", "jobs", job_name, f"{QUEUE_LABEL}={queue}")
    else:
        raise failure(
            "the cluster suspended the helper's Job, as Kueue does with a Job that names no queue. "
            f"Give the run, or its claim, the label {QUEUE_LABEL}."
        )
    log.info("waiting for Kueue to admit the helper's Job %s from queue %s", job_name, queue)
    while held_job():
        time.sleep(1)
    return True


def _phase(pod: Object) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def _unschedulable(pod: Object) -> Object | None:
    """Returns the condition in which the scheduler says why the pod has no node."""
    conditions = pod.get("status", {}).get("conditions", ())
    return next((found for found in conditions if (found["type"], found["status"]) == ("PodScheduled", "False")), None)


def _cause_of_wait(pod: Object) -> str:
    """Quotes what the kubelet or the scheduler says about a pod that has not started."""
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if message := container.get("state", {}).get("waiting", {}).get("message"):
            return f"container {container['name']}, image {container.get('image')}: {message}"
    if condition := _unschedulable(pod):
        return str(condition.get("message", ""))
    return f"pod {pod['metadata']['name']} is starting"


def _refusals(kubectl: Kubectl, job_name: str) -> str:
    """Returns why the Job could not create its pod, which a quota or Pod Security tells only in events."""
    about = f"--field-selector=involvedObject.name={job_name},reason=FailedCreate"
    return kubectl.run("get", "events", about, "--output=jsonpath={.items[*].message}")
