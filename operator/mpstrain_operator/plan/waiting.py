"""Explains why a run is Pending, so that its user need not search the Job, the pod and their events for the cause."""

import re
from datetime import datetime

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.pod import IMAGE_ERRORS
from mpstrain.contract.resource.status import Phase
from mpstrain_operator.objects import Object, condition_of
from mpstrain_operator.plan.active import ActiveRun, PhaseChoice
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Cause
from mpstrain_operator.plan.pods import Pod
from mpstrain_operator.plan.refusals import cause_of_refusal, limit_range_advice

_REASON_OF_POD_EVENT = {
    "FailedMount": Reason.VOLUME_UNAVAILABLE,
    "FailedAttachVolume": Reason.VOLUME_UNAVAILABLE,
    "FailedPrepareDynamicResources": Reason.GPU_UNAVAILABLE,
    "FailedResourceClaimCreation": Reason.GPU_UNAVAILABLE,
    "FailedCreatePodSandBox": Reason.CONTAINER_NOT_CREATED,
}
# The scheduler gives its causes only as text. These phrases have spaces, which the name of a user's object has not.
_ABOUT_STORAGE = re.compile(
    'persistentvolumeclaim "|unbound immediate PersistentVolumeClaims|available persistent volumes'
    "|PersistentVolume's node affinity|volume node affinity conflict|PersistentVolumeClaim with ReadWriteOncePod"
    '|plugin "VolumeBinding"'
)


def waiting_for_trainer(draft: Draft, run: ActiveRun) -> PhaseChoice | None:
    """Applies while there is a pod whose trainer has not started."""
    pod = run.pod
    if pod is None:
        return None
    if cause := _cause_in_containers(pod):
        if cause.reason == Reason.IMAGE_UNAVAILABLE == draft.status.reason:
            # The kubelet alternates between two texts, and only the first says why the pull failed.
            cause = Cause(cause.reason, draft.status.message or "")
        return PhaseChoice(Phase.PENDING, cause)
    # A pod's events say more than its status only once it has a node, or while its GPU claim cannot be made.
    if pod.node or pod.lacks_gpu_claim:
        cause = _cause_in_pod_events(run.observed.warnings) or _cause_in_scheduling(pod)
        return PhaseChoice(Phase.PENDING, cause, waiting_on=pod.object)
    cause, claim = _cause_in_scheduling(pod), run.observed.claim
    if cause.reason == Reason.VOLUME_UNAVAILABLE and claim and claim["status"].get("phase") == "Pending":
        return PhaseChoice(Phase.PENDING, _cause_in_claim(claim, run.observed.warnings, cause), waiting_on=claim)
    return PhaseChoice(Phase.PENDING, cause)


def waiting_for_pod(draft: Draft, run: ActiveRun) -> PhaseChoice:
    """Applies whenever no other phase policy does, which leaves a Job that has yet to make its next pod."""
    last_pod = draft.status.pod
    refusals = [event for event in run.observed.warnings if event["reason"] == "FailedCreate"]
    refusals = [event for event in refusals if last_pod is None or _last_seen(event) > last_pod.creation_time]
    if refusals:
        cause = cause_of_refusal(max(refusals, key=_last_seen).get("message", ""), Reason.POD_REFUSED)
        advice = limit_range_advice(run.resource, run.job, run.observed.limit_ranges)
        if advice and cause.reason == Reason.POD_REFUSED:
            cause = Cause(cause.reason, f"{advice} The API server said: {cause.message}")
    elif last_pod:
        cause = Cause(
            Reason.BACKING_OFF,
            f"pod {last_pod.name} has ended. Kubernetes waits before it makes the next: 10 s at first, and "
            "twice as long each time, up to some minutes. That holds after an eviction too.",
        )
    else:
        cause = Cause(Reason.WAITING_FOR_POD, "the Job has made no pod yet")
    return PhaseChoice(Phase.PENDING, cause, waiting_on=run.job)


def _cause_in_claim(claim: Object, warnings: tuple[Object, ...], schedulers: Cause) -> Cause:
    """Names the claim and its class, which the scheduler does not."""
    storage_class = claim["spec"].get("storageClassName")
    of_class = f"of StorageClass {storage_class}" if storage_class else "which has no StorageClass"
    said = max(warnings, key=_last_seen).get("message", "") if warnings else schedulers.message
    return Cause(schedulers.reason, f"the claim {claim['metadata']['name']}, {of_class}, has no volume: {said}")


def _cause_in_containers(pod: Pod) -> Cause | None:
    for name, container in pod.containers.items():
        waiting = container.get("state", {}).get("waiting", {})
        message = f"container {name}, image {container.get('image')}: {waiting.get('message', '')}"
        if waiting.get("reason") in IMAGE_ERRORS:
            return Cause(Reason.IMAGE_UNAVAILABLE, message)
        if waiting.get("reason", "").startswith("CreateContainer"):
            return Cause(Reason.CONTAINER_NOT_CREATED, message)
    sidecar = pod.containers.get("mps", {})
    if "running" in sidecar.get("state", {}) and not sidecar.get("started"):
        return Cause(Reason.SIDECAR_STARTING, "the MPS sidecar has no live server yet")
    return None


def _cause_in_pod_events(warnings: tuple[Object, ...]) -> Cause | None:
    relevant = [event for event in warnings if event["reason"] in _REASON_OF_POD_EVENT]
    if not relevant:
        return None
    newest = max(relevant, key=_last_seen)
    return cause_of_refusal(newest.get("message", ""), _REASON_OF_POD_EVENT[newest["reason"]])


def _cause_in_scheduling(pod: Pod) -> Cause:
    scheduled = condition_of(pod.object, "PodScheduled")
    if scheduled and scheduled["status"] == "False":
        message = scheduled.get("message", "")
        return Cause(Reason.VOLUME_UNAVAILABLE if _ABOUT_STORAGE.search(message) else Reason.UNSCHEDULABLE, message)
    return Cause(Reason.POD_STARTING, f"pod {pod.name} is starting")


def _last_seen(event: Object) -> datetime:
    return datetime.fromisoformat(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
