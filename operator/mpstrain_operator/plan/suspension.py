"""Reports a run that is held back, whether by `spec.suspend` or by Kueue.

Once a Job has a queue label, its `suspend` field belongs to Kueue, and `spec.suspend` no longer applies.
"""

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import ConditionType, Phase
from mpstrain_operator.objects import QUEUE_LABEL, Object
from mpstrain_operator.plan.active import ActiveRun, PhaseChoice
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Cause

_SUSPENDED = Cause(Reason.SUSPENDED, "set spec.suspend to false to go on")


def set_suspended_condition(draft: Draft, run: ActiveRun) -> None:
    """Says whether a suspension that the user asked for has taken effect."""
    if not run.resource["spec"].get("suspend"):
        draft.set_condition(ConditionType.SUSPENDED, False, Reason.NOT_SUSPENDED)
    elif queue_of(run.job):
        message = "spec.suspend does not apply to a queued run. Set spec.active: false on its Kueue Workload."
        draft.set_condition(ConditionType.SUSPENDED, False, Reason.MANAGED_BY_QUEUE, message)
    elif _job_is_at_rest(run):
        draft.set_condition(ConditionType.SUSPENDED, True, *_SUSPENDED)
    else:
        draft.set_condition(ConditionType.SUSPENDED, False, Reason.SUSPENDING, "the pod has not ended yet")


def suspended_by_user(draft: Draft, run: ActiveRun) -> PhaseChoice | None:
    """Applies once `set_suspended_condition` has found the suspension to be in effect."""
    in_effect = draft.condition(ConditionType.SUSPENDED).status == "True"
    return PhaseChoice(Phase.SUSPENDED, _SUSPENDED) if in_effect else None


def queued_by_kueue(draft: Draft, run: ActiveRun) -> PhaseChoice | None:
    """Applies until Kueue admits the Job, and again after it has evicted it."""
    if (queue := queue_of(run.job)) and _job_is_at_rest(run):
        return PhaseChoice(Phase.QUEUED, Cause(Reason.QUEUED, f"Kueue has not admitted the Job from queue {queue}"))
    return None


def queue_of(job: Object) -> str | None:
    """Returns the Kueue queue. It is read from the Job, because a namespace's default queue adds the label there."""
    queue: str | None = job["metadata"].get("labels", {}).get(QUEUE_LABEL)
    return queue


def _job_is_at_rest(run: ActiveRun) -> bool:
    return bool(run.job["spec"].get("suspend")) and not run.has_any_pod
