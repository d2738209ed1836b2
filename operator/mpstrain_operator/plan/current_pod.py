"""Decides which of a Job's pods the status describes, and deals with one that is stuck or whose node has died.

It is usually the newest pod. But after losing touch with the API server, Kubernetes can make a second pod beside the
first, and then delete either one. It also leaves a pod Running on a dead node, since only its kubelet could end it, and
a Job never removes a pod that holds a GPU but will never train or finish.
"""

from datetime import datetime, timedelta

from mpstrain.api.errors import Reason
from mpstrain.api.status import LastFailure, Phase, PodRef
from mpstrain_operator.objects import condition_of, is_owned_by, true_condition
from mpstrain_operator.plan import conditions
from mpstrain_operator.plan.model import Cause, DeletePod, Observed
from mpstrain_operator.plan.pods import FINAL_EXIT_CODES, Pod
from mpstrain_operator.plan.status_builder import ActiveRun, PhaseChoice, StatusBuilder

# A pod may outlive its trainer by this long, since the sidecar needs a few seconds to stop its daemon.
_MAX_LINGER = timedelta(seconds=20)

# A pod is not ready while it starts or stops, and most have done so sooner than this.
_DOUBT_AFTER = timedelta(seconds=60)
_ASK_AGAIN_AFTER = timedelta(seconds=30)
_NOT_HANDED_ON = (
    " If the node's container toolkit ignores NVIDIA_VISIBLE_DEVICES, or its kubelet has EnvFiles off, the "
    "administrator can set gpu.allocation=inContainer."
)


def own_pods(builder: StatusBuilder, observed: Observed) -> list[Pod]:
    assert builder.status.job is not None
    return [Pod(item) for item in observed.pods if is_owned_by(item, builder.status.job.uid)]


def follow_pods(builder: StatusBuilder, observed: Observed, pods: list[Pod]) -> Pod | None:
    """Brings the status up to date with the Job's pods, and returns the pod that it now describes.

    A pod that no longer exists is returned only if its daemon failed, since that can still end the run.
    """
    in_order = _pods_to_record(pods, builder.status.pod)
    for pod in in_order:
        _record_pod(builder, pod, observed)
    if not in_order:
        return None
    current = in_order[-1]
    return None if current.gone and not current.daemon_failure() else current


def _pods_to_record(pods: list[Pod], recorded: PodRef | None) -> list[Pod]:
    """Returns the pod that the status names, then those that came and went after it, and last the current one."""
    by_age = sorted(pods, key=lambda pod: (pod.created_at, pod.uid))
    known = [pod for pod in by_age if recorded and pod.uid == recorded.uid]
    others = [pod for pod in by_age if pod not in known]
    newer = [pod for pod in others if not recorded or pod.created_at > recorded.creation_time]
    alive = [pod for pod in (*known, *others) if not pod.finished and not pod.deleting]
    decisive = [pod for pod in (*known, *reversed(others)) if pod.exit_code in FINAL_EXIT_CODES]
    if not alive and recorded and recorded.exit_code in FINAL_EXIT_CODES:
        return known
    if not (current := next(iter(alive + decisive), None)):
        return known + newer
    if current in known:
        return known
    return [*known, *(pod for pod in newer if pod.created_at < current.created_at), current]


def _record_pod(builder: StatusBuilder, pod: Pod, observed: Observed) -> None:
    recorded = builder.status.pod
    if recorded is None or recorded.uid != pod.uid:
        builder.update(attempts=builder.status.attempts + 1, pod=None)
        conditions.reset(builder, observed.resource)
    elif recorded.exit_code is not None and pod.exit_code is None:
        # This view of the pod is older than the one that the status already holds.
        return
    conditions.record(builder, pod, observed.live_report)
    builder.update(
        pod=PodRef(name=pod.name, uid=pod.uid, creation_time=pod.created_at, node=pod.node, exit_code=pod.exit_code),
        start_time=builder.status.start_time or pod.trainer_started_at,
    )
    if failure := pod.failure():
        was_handed_none = failure.reason == Reason.NO_GPU and builder.status.allocation == "devicePlugin"
        message = failure.message + (_NOT_HANDED_ON if was_handed_none else "")
        builder.update(last_failure=LastFailure(reason=failure.reason, message=message, pod=pod.name))


def replace_lingering_pod(builder: StatusBuilder, run: ActiveRun) -> DeletePod | None:
    """Applies when the trainer has ended but another container, such as an injected proxy, does not exit."""
    return DeletePod(run.pod.name, run.pod.uid) if run.pod and is_lingering(run.pod, builder.now) else None


def replace_pod_without_daemon(builder: StatusBuilder, run: ActiveRun) -> DeletePod | None:
    """Applies when the sidecar cannot start. The kubelet would restart it forever, and never start the trainer."""
    pod = run.pod
    if pod and not pod.deleting and not pod.trainer_started_at and pod.daemon_failure():
        return DeletePod(pod.name, pod.uid)
    return None


def linger_deadline(pod: Pod | None) -> datetime | None:
    """Returns when to stop waiting for a pod whose trainer has ended."""
    if pod and pod.termination and pod.trainer_started_at and not pod.finished and not pod.deleting:
        return datetime.fromisoformat(pod.termination["finishedAt"]) + _MAX_LINGER
    return None


def is_lingering(pod: Pod | None, now: datetime) -> bool:
    deadline = linger_deadline(pod)
    return deadline is not None and now >= deadline


def node_is_lost(builder: StatusBuilder, run: ActiveRun) -> PhaseChoice | None:
    """Applies while the pod's node is not ready."""
    node = run.observed.node
    if not (node and run.pod and run.pod.node == node["metadata"]["name"]) or true_condition(node, "Ready"):
        return None
    name, ready = run.pod.node, condition_of(node, "Ready") or {}
    message = (
        f"node {name} is not ready: {ready.get('message', '').rstrip('.')}. The run goes on if the node comes back. If "
        "the node is off for good, an administrator can move the run, which resumes from its last checkpoint: "
        f"kubectl taint node {name} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
    )
    return PhaseChoice(Phase.PENDING, Cause(Reason.NODE_LOST, message))


def doubted_node(pod: Pod | None, now: datetime) -> str | None:
    """Returns the name of the pod's node if its state is worth a request."""
    since = _doubted_since(pod)
    return pod.node if pod and since and now >= since else None


def next_look(pod: Pod | None, now: datetime) -> datetime | None:
    since = _doubted_since(pod)
    return since if since is None or since > now else now + _ASK_AGAIN_AFTER


def _doubted_since(pod: Pod | None) -> datetime | None:
    if pod is None or pod.scheduled_at is None or true_condition(pod.object, "Ready"):
        return None
    ready = condition_of(pod.object, "Ready") or {}
    changed = ready.get("lastTransitionTime")
    since = datetime.fromisoformat(changed) if changed else pod.scheduled_at
    # Only the node's controller marks a pod as not ready while its containers are.
    return since if true_condition(pod.object, "ContainersReady") else since + _DOUBT_AFTER
