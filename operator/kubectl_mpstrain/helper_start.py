"""Waits for a helper's pod to run, and says what keeps it from that."""

import logging
import time

from kubectl_mpstrain.client import Kubectl, Object, failure
from kubectl_mpstrain.helper_job import HELPER_LABEL
from mpstrain.contract.resource.pod import IMAGE_ERRORS
from mpstrain.contract.resource.spec import QUEUE_LABEL

log = logging.getLogger("mpstrain.kubectl")

# This allows for a new node's start. Time in a queue does not count.
_START_TIMEOUT_S = 600
# After this long without a node, the next placement is tried. A volume that is still being made needs some of it.
_PATIENCE_S = 15


def wait_for_pod(kubectl: Kubectl, job_name: str, queue: str | None, *, is_last: bool) -> str | None:
    """Returns the name of the Job's pod once it runs, or None if it finds no node and another placement is left."""
    began, told = time.monotonic(), None
    while True:
        pod = next(iter(kubectl.get("pods", selector=f"{HELPER_LABEL}={job_name}")), None)
        if pod and phase_of(pod) == "Running":
            return str(pod["metadata"]["name"])
        if pod is None and _wait_in_queue(kubectl, job_name, queue):
            began = time.monotonic()
        if pod is None and (refusals := _refusals(kubectl, job_name)):
            raise failure(f"the cluster refused the helper pod: {refusals}")
        waited, cause = time.monotonic() - began, _cause_of_wait(pod) if pod else "its Job made no pod"
        if pod and any(waiting.get("reason") in IMAGE_ERRORS for _, waiting in _waiting_containers(pod)):
            raise failure(
                f"the helper pod's image cannot be pulled: {cause}. Name another with --helper-image. Any image that "
                "has `python` 3.11 or later will do, such as the chart's present mpstrain-mps."
            )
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


def phase_of(pod: Object) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def _unschedulable(pod: Object) -> Object | None:
    """Returns the condition in which the scheduler says why the pod has no node."""
    conditions = pod.get("status", {}).get("conditions", ())
    return next((found for found in conditions if (found["type"], found["status"]) == ("PodScheduled", "False")), None)


def _waiting_containers(pod: Object) -> list[tuple[Object, Object]]:
    status = pod.get("status", {})
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return [(container, container.get("state", {}).get("waiting", {})) for container in containers]


def _cause_of_wait(pod: Object) -> str:
    """Quotes what the kubelet or the scheduler says about a pod that has not started."""
    for container, waiting in _waiting_containers(pod):
        if message := waiting.get("message"):
            return f"container {container['name']}, image {container.get('image')}: {message}"
    if condition := _unschedulable(pod):
        return str(condition.get("message", ""))
    return f"pod {pod['metadata']['name']} is starting"


def _refusals(kubectl: Kubectl, job_name: str) -> str:
    """Returns why the Job could not create its pod, which a quota or Pod Security tells only in events."""
    about = f"--field-selector=involvedObject.name={job_name},reason=FailedCreate"
    return kubectl.run("get", "events", about, "--output=jsonpath={.items[*].message}")
