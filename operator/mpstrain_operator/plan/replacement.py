"""Deletes a pod that holds a GPU but will never train or finish, which its Job alone would leave there for good."""

from datetime import datetime, timedelta

from mpstrain_operator.plan.actions import DeletePod
from mpstrain_operator.plan.active import ActiveRun
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.pods import Pod

# A pod may outlive its trainer by this long, since the sidecar needs a few seconds to stop its daemon.
_MAX_LINGER = timedelta(seconds=20)


def replace_lingering_pod(draft: Draft, run: ActiveRun) -> DeletePod | None:
    """Applies when the trainer has ended but another container, such as an injected proxy, does not exit."""
    return DeletePod(run.pod.name, run.pod.uid) if run.pod and is_lingering(run.pod, draft.now) else None


def replace_pod_without_daemon(draft: Draft, run: ActiveRun) -> DeletePod | None:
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
