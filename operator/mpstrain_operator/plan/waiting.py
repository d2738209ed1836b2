"""Says whether a run is Running, or why it is Pending, so that its user need not search the Job, the pod and events.

Where Kubernetes gives a cause only as text, its own opening words are matched. They have spaces, so no name that a user
chose can be mistaken for them.
"""

import re
from collections.abc import Iterator
from datetime import datetime

from mpstrain.api.errors import Reason
from mpstrain.api.pod import IMAGE_ERRORS
from mpstrain.api.schema import parse_quantity
from mpstrain.api.status import ConditionType, Phase
from mpstrain_operator.objects import Object, condition_of, true_condition
from mpstrain_operator.plan.model import Cause, Refusal
from mpstrain_operator.plan.pods import FINAL_EXIT_CODES, Pod
from mpstrain_operator.plan.status_builder import ActiveRun, PhaseChoice, StatusBuilder

_RUNNING = PhaseChoice(Phase.RUNNING, Cause(Reason.TRAINER_STARTED))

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

_FORBIDDEN = re.compile(r'.*?\S+ "[^"]*" is forbidden: ')
_QUOTA = re.compile(r"exceeded quota: |failed quota: |status unknown for quota: |insufficient quota to ")
_POD_SECURITY = 'violates PodSecurity "'
_WEBHOOK = 'admission webhook "'


def trainer_has_started(builder: StatusBuilder, run: ActiveRun) -> PhaseChoice | None:
    """Applies from the start of the trainer's container until its pod has finished."""
    if not (run.pod and run.pod.trainer_started_at):
        return None
    # A warning takes the place of the usual reason, so that `kubectl get` shows it.
    warning = builder.warning(ConditionType.STORAGE_INTACT) or builder.warning(ConditionType.QUEUE_LABEL_APPLIED)
    return PhaseChoice(Phase.RUNNING, warning) if warning else _RUNNING


def job_is_finishing(builder: StatusBuilder, run: ActiveRun) -> PhaseChoice | None:
    """Applies between the last pod's end and the Job's, when Pending would wrongly promise another pod."""
    last_pod = builder.status.pod
    no_more_pods = true_condition(run.job, "FailureTarget") or (last_pod and last_pod.exit_code in FINAL_EXIT_CODES)
    return _RUNNING if no_more_pods and builder.status.start_time else None


def waiting_for_trainer(builder: StatusBuilder, run: ActiveRun) -> PhaseChoice | None:
    """Applies while there is a pod whose trainer has not started."""
    pod = run.pod
    if pod is None:
        return None
    if cause := _cause_in_containers(pod):
        if cause.reason == Reason.IMAGE_UNAVAILABLE == builder.status.reason:
            # The kubelet alternates between two texts, and only the first says why the pull failed.
            cause = Cause(cause.reason, builder.status.message or "")
        return PhaseChoice(Phase.PENDING, cause)
    # A pod's events say more than its status only once it has a node, or while its GPU claim cannot be made.
    if pod.node or pod.lacks_gpu_claim:
        cause = _cause_in_pod_events(run.observed.warnings) or _cause_in_scheduling(pod)
        return PhaseChoice(Phase.PENDING, cause, waiting_on=pod.object)
    cause, claim = _cause_in_scheduling(pod), run.observed.claim
    if cause.reason == Reason.VOLUME_UNAVAILABLE and claim and claim["status"].get("phase") == "Pending":
        return PhaseChoice(Phase.PENDING, _cause_in_claim(claim, run.observed.warnings, cause), waiting_on=claim)
    return PhaseChoice(Phase.PENDING, cause)


def waiting_for_pod(builder: StatusBuilder, run: ActiveRun) -> PhaseChoice:
    """Applies whenever no other phase policy does, which leaves a Job that has yet to make its next pod."""
    last_pod = builder.status.pod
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


def is_invalid_object(refusal: Refusal) -> bool:
    """Returns whether trying again cannot help. A policy answers with the same codes, but it or a label may change."""
    if _WEBHOOK in refusal.message:
        return False
    return refusal.code in (400, 413) or (refusal.code == 422 and refusal.names_fields)


def cause_of_refusal(message: str, default_reason: Reason) -> Cause:
    # The prefix names the pod, differently at each try, and keeping it would cause a status write each time.
    message = _FORBIDDEN.sub("", message, count=1)
    if _QUOTA.match(message):
        return Cause(Reason.QUOTA_EXCEEDED, message)
    return Cause(Reason.POD_SECURITY if message.startswith(_POD_SECURITY) else default_reason, message)


def limit_range_advice(resource: Object, job: Object, limit_ranges: tuple[Object, ...]) -> str:
    """Names each container that a LimitRange refuses, and the setting to change. The API server names neither."""
    own = resource["spec"].get("pod", {}).get("resources", {})
    pod = job["spec"]["template"]["spec"]
    sentences = []
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        for part, amount, rule in _broken_rules(container.get("resources", {}), limit_ranges):
            if container["name"] != "trainer":
                setting = f"the chart's runDefaults.sidecarResources.{part}.{amount}"
            elif amount in own.get(part, {}):
                setting = f"spec.pod.resources.{part}.{amount}"
            else:
                setting = f"the chart's runDefaults.resources.{part}.{amount}, or spec.pod.resources"
            sentences.append(f"Container {container['name']} {rule}: change {setting}.")
    return " ".join([*sentences, "Then make the run again."]) if sentences else ""


def _broken_rules(resources: Object, limit_ranges: tuple[Object, ...]) -> Iterator[tuple[str, str, str]]:
    """Yields `requests` or `limits`, the amount's name, and the rule that it breaks."""
    requests, limits = (
        {name: parse_quantity(value) for name, value in resources.get(part, {}).items()}
        for part in ("requests", "limits")
    )
    for limit_range in limit_ranges:
        source = f"LimitRange {limit_range['metadata']['name']}"
        for rules in (rules for rules in limit_range["spec"].get("limits") or () if rules["type"] == "Container"):
            for name, least in rules.get("min", {}).items():
                if name in requests and requests[name] < parse_quantity(least):
                    yield "requests", name, f"must request at least {least} of {name}, by {source}"
            for name, most in rules.get("max", {}).items():
                if name in limits and limits[name] > parse_quantity(most):
                    yield "limits", name, f"may have at most {most} of {name}, by {source}"
            for name, ratio in rules.get("maxLimitRequestRatio", {}).items():
                if name in limits and name in requests and limits[name] > requests[name] * parse_quantity(ratio):
                    yield "requests", name, f"may have a {name} limit of at most {ratio} times its request, by {source}"
