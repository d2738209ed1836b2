"""Notices a run whose node has died. Kubernetes leaves such a pod Running, since only its kubelet could end it."""

from datetime import datetime, timedelta

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import Phase
from mpstrain_operator.objects import condition_of, true_condition
from mpstrain_operator.plan.active import ActiveRun, PhaseChoice
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Cause
from mpstrain_operator.plan.pods import Pod

# A pod is not ready while it starts or stops, and most have done so sooner than this.
_DOUBT_AFTER = timedelta(seconds=60)
_ASK_AGAIN_AFTER = timedelta(seconds=30)


def node_is_lost(draft: Draft, run: ActiveRun) -> PhaseChoice | None:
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
