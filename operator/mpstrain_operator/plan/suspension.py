"""Reports a run that is held back, whether by `spec.suspend`, by Kueue or by someone else.

Once a Job has a queue label, its `suspend` field belongs to Kueue, and `spec.suspend` no longer applies.
"""

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.spec import QUEUE_LABEL
from mpstrain.contract.resource.status import ConditionType, Phase
from mpstrain_operator.objects import OWN_SUSPENSION_ANNOTATION, Object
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


def check_queue_label(draft: Draft, run: ActiveRun) -> None:
    """Warns of a queue label that was added or changed after the Job was made, which Kueue therefore never sees."""
    wanted, actual = queue_of(run.resource), queue_of(run.job)
    message = (
        f"the label {QUEUE_LABEL}={wanted} came after the run's Job was made, so the Job stays in "
        f"{f'queue {actual}' if actual else 'no queue'}. To change that, make the run again with the label."
    )
    is_ignored = wanted and wanted != actual
    draft.set_warning(
        ConditionType.QUEUE_LABEL_APPLIED, Cause(Reason.QUEUE_LABEL_IGNORED, message) if is_ignored else None
    )


def suspended_by_user(draft: Draft, run: ActiveRun) -> PhaseChoice | None:
    """Applies once `set_suspended_condition` has found the suspension to be in effect."""
    in_effect = draft.condition(ConditionType.SUSPENDED).status == "True"
    return PhaseChoice(Phase.SUSPENDED, _SUSPENDED) if in_effect else None


def queued_by_kueue(draft: Draft, run: ActiveRun) -> PhaseChoice | None:
    """Applies until Kueue admits the Job, and again after it has evicted it."""
    if (queue := queue_of(run.job)) and _job_is_at_rest(run):
        message = f"Kueue has not admitted the Job from queue {queue}{_kueues_own_words(run)}"
        return PhaseChoice(Phase.QUEUED, Cause(Reason.QUEUED, message), waiting_on=run.job)
    return None


def held_by_another(draft: Draft, run: ActiveRun) -> PhaseChoice | None:
    """Applies to a Job in no queue that someone else has suspended, as Kueue's `manageJobsWithoutQueueName` does."""
    if is_held_by_another(run.job) and _job_is_at_rest(run):
        message = (
            "something other than this run has suspended its Job, and only that can resume it. If it was Kueue, "
            f"make the run again with the label {QUEUE_LABEL}."
        )
        return PhaseChoice(Phase.QUEUED, Cause(Reason.QUEUED, message))
    return None


def is_held_by_another(job: Object) -> bool:
    """A Job of the first release has no annotation, and its suspension counts as the operator's own."""
    return bool(job["spec"].get("suspend")) and job["metadata"]["annotations"].get(OWN_SUSPENSION_ANNOTATION) == "false"


def queue_of(item: Object) -> str | None:
    """Returns the Kueue queue. The Job's is the one that counts, because a default queue adds the label there."""
    queue: str | None = item["metadata"].get("labels", {}).get(QUEUE_LABEL)
    return queue


def _kueues_own_words(run: ActiveRun) -> str:
    """Quotes why the Workload has no quota. Only that tells a full queue from a Job that can never be admitted."""
    for workload in run.observed.workloads:
        for condition in workload.get("status", {}).get("conditions", ()):
            if (condition["type"], condition["status"]) == ("QuotaReserved", "False"):
                return f". {condition.get('reason')}: {condition.get('message')}"
    return ""


def _job_is_at_rest(run: ActiveRun) -> bool:
    return bool(run.job["spec"].get("suspend")) and not run.has_any_pod
