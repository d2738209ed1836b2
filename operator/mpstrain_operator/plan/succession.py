"""Decides which of a Job's pods the status describes, and records each pod that has come and gone.

It is usually the newest pod. But after losing touch with the API server, Kubernetes can make a second pod beside the
first, and then delete either one.
"""

from mpstrain.contract.resource.status import LastFailure, PodRef
from mpstrain_operator.objects import is_owned_by
from mpstrain_operator.plan import evidence
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Observed
from mpstrain_operator.plan.pods import FINAL_EXIT_CODES, Pod


def own_pods(draft: Draft, observed: Observed) -> list[Pod]:
    assert draft.status.job is not None
    return [Pod(item) for item in observed.pods if is_owned_by(item, draft.status.job.uid)]


def follow_pods(draft: Draft, observed: Observed, pods: list[Pod]) -> Pod | None:
    """Brings the status up to date with the Job's pods, and returns the pod that it now describes.

    A pod that no longer exists is returned only if its daemon failed, since that can still end the run.
    """
    succession = _pods_to_record(pods, draft.status.pod)
    for pod in succession:
        _record_pod(draft, pod, observed)
    if not succession:
        return None
    current = succession[-1]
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


def _record_pod(draft: Draft, pod: Pod, observed: Observed) -> None:
    recorded = draft.status.pod
    if recorded is None or recorded.uid != pod.uid:
        draft.update(attempts=draft.status.attempts + 1, pod=None)
        evidence.reset(draft, observed.resource)
    elif recorded.exit_code is not None and pod.exit_code is None:
        # This view of the pod is older than the one that the status already holds.
        return
    evidence.record(draft, pod, observed.live_report)
    draft.update(
        pod=PodRef(name=pod.name, uid=pod.uid, creation_time=pod.created_at, node=pod.node, exit_code=pod.exit_code),
        start_time=draft.status.start_time or pod.trainer_started_at,
    )
    if failure := pod.failure():
        draft.update(last_failure=LastFailure(reason=failure.reason, message=failure.message, pod=pod.name))
