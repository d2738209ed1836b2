"""Says why a trainer is not running yet. Some causes show only as events, on the Job or on the pod."""

import re
from collections.abc import Sequence
from datetime import datetime

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import Status
from mpstrain_operator.objects import Object, moment
from mpstrain_operator.plan.model import Why
from mpstrain_operator.plan.pods import Pod

_IMAGE_TROUBLE = (
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "ErrImageNeverPull",
    "RegistryUnavailable",
)
_POD_EVENTS = {
    "FailedMount": Reason.VOLUME_UNAVAILABLE,
    "FailedAttachVolume": Reason.VOLUME_UNAVAILABLE,
    "FailedPrepareDynamicResources": Reason.GPU_UNAVAILABLE,
    "FailedResourceClaimCreation": Reason.GPU_UNAVAILABLE,
    "FailedCreatePodSandBox": Reason.CONTAINER_NOT_CREATED,
}


def for_pod_to_exist(status: Status, warnings: Sequence[Object]) -> Why:
    since = status.pod.creation_time if status.pod else None
    if event := _newest([e for e in warnings if e["reason"] == "FailedCreate"], since):
        return refused(event.get("message", ""), Reason.POD_REFUSED)
    if status.pod:
        return Why(
            Reason.BACKING_OFF,
            f"pod {status.pod.name} has ended. Kubernetes waits before it makes the next: 10 s at first, and "
            "twice as long each time, up to some minutes. That holds after an eviction too.",
        )
    return Why(Reason.WAITING_FOR_POD, "the Job has made no pod yet")


def for_trainer(pod: Pod, warnings: Sequence[Object]) -> tuple[Why, bool]:
    """Also returns whether the pod's events could say more."""
    for name, container in pod.containers.items():
        waiting = container.get("state", {}).get("waiting", {})
        cause = f"container {name}, image {container.get('image')}: {waiting.get('message', '')}"
        if waiting.get("reason") in _IMAGE_TROUBLE:
            return Why(Reason.IMAGE_UNAVAILABLE, cause), False
        if waiting.get("reason", "").startswith("CreateContainer"):
            return Why(Reason.CONTAINER_NOT_CREATED, cause), False
    if "running" in (sidecar := pod.containers.get("mps", {})).get("state", {}) and not sidecar.get("started"):
        return Why(Reason.SIDECAR_STARTING, "the MPS sidecar has no live server yet"), False

    lacks_claim = bool(pod.object["spec"].get("resourceClaims")) and not pod.status.get("resourceClaimStatuses")
    ask = bool(pod.node) or lacks_claim
    if ask and (event := _newest([e for e in warnings if e["reason"] in _POD_EVENTS], None)):
        return refused(event.get("message", ""), _POD_EVENTS[event["reason"]]), True
    for condition in pod.status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            message = condition.get("message", "")
            about_storage = re.search("persistentvolume|persistent volume", message, re.IGNORECASE)
            return Why(Reason.VOLUME_UNAVAILABLE if about_storage else Reason.UNSCHEDULABLE, message), ask
    return Why(Reason.POD_STARTING, f"pod {pod.name} is starting"), ask


def refused(message: str, otherwise: Reason) -> Why:
    # Each try has another random name, which would be a status write each time.
    message = re.sub(r'.*?\S+ "[^"]*" is forbidden: ', "", message, count=1)
    if "quota" in message:
        return Why(Reason.QUOTA_EXCEEDED, message)
    return Why(Reason.POD_SECURITY if "PodSecurity" in message else otherwise, message)


def _newest(events: list[Object], since: datetime | None) -> Object | None:
    def when(event: Object) -> datetime:
        return moment(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])

    return max((e for e in events if since is None or when(e) > since), key=when, default=None)
