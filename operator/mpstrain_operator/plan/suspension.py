"""Holds a run back and lets it go on, and reports one that is held, whether by `spec.suspend`, Kueue or someone else.

Once a Job has a queue label, its `suspend` field belongs to Kueue, and `spec.suspend` no longer applies.
"""

import json

from mpstrain.api.errors import Reason
from mpstrain.api.spec import QUEUE_LABEL
from mpstrain.api.status import ConditionType, Phase
from mpstrain_operator.objects import OWN_SUSPENSION_ANNOTATION, Object, uid_of
from mpstrain_operator.plan.model import Cause, PatchJob
from mpstrain_operator.plan.status_builder import ActiveRun, PhaseChoice, StatusBuilder

_SUSPENDED = Cause(Reason.SUSPENDED, "set spec.suspend to false to go on")


def set_suspended_condition(builder: StatusBuilder, run: ActiveRun) -> None:
    """Says whether a suspension that the user asked for has taken effect."""
    if not run.resource["spec"].get("suspend"):
        builder.set_condition(ConditionType.SUSPENDED, False, Reason.NOT_SUSPENDED)
    elif queue_of(run.job):
        message = "spec.suspend does not apply to a queued run. Set spec.active: false on its Kueue Workload."
        builder.set_condition(ConditionType.SUSPENDED, False, Reason.MANAGED_BY_QUEUE, message)
    elif _job_is_at_rest(run):
        builder.set_condition(ConditionType.SUSPENDED, True, *_SUSPENDED)
    else:
        builder.set_condition(ConditionType.SUSPENDED, False, Reason.SUSPENDING, "the pod has not ended yet")


def check_queue_label(builder: StatusBuilder, run: ActiveRun) -> None:
    """Warns of a queue label that was added or changed after the Job was made, which Kueue therefore never sees."""
    wanted, actual = queue_of(run.resource), queue_of(run.job)
    message = (
        f"the label {QUEUE_LABEL}={wanted} came after the run's Job was made, so the Job stays in "
        f"{f'queue {actual}' if actual else 'no queue'}. To change that, make the run again with the label."
    )
    is_ignored = wanted and wanted != actual
    builder.set_warning(
        ConditionType.QUEUE_LABEL_APPLIED, Cause(Reason.QUEUE_LABEL_IGNORED, message) if is_ignored else None
    )


def suspended_by_user(builder: StatusBuilder, run: ActiveRun) -> PhaseChoice | None:
    """Applies once `set_suspended_condition` has found the suspension to be in effect."""
    in_effect = builder.condition(ConditionType.SUSPENDED).status == "True"
    return PhaseChoice(Phase.SUSPENDED, _SUSPENDED) if in_effect else None


def queued_by_kueue(builder: StatusBuilder, run: ActiveRun) -> PhaseChoice | None:
    """Applies until Kueue admits the Job, and again after it has evicted it."""
    if (queue := queue_of(run.job)) and _job_is_at_rest(run):
        message = f"Kueue has not admitted the Job from queue {queue}{_kueues_own_words(run)}"
        return PhaseChoice(Phase.QUEUED, Cause(Reason.QUEUED, message), waiting_on=run.job)
    return None


def held_by_another(builder: StatusBuilder, run: ActiveRun) -> PhaseChoice | None:
    """Applies to a Job in no queue that someone else has suspended, as Kueue's `manageJobsWithoutQueueName` does."""
    if is_held_by_another(run.job) and _job_is_at_rest(run):
        message = (
            "something other than this run has suspended its Job, and only that can resume it. If it was Kueue, "
            f"make the run again with the label {QUEUE_LABEL}."
        )
        return PhaseChoice(Phase.QUEUED, Cause(Reason.QUEUED, message))
    return None


def is_held_by_another(job: Object) -> bool:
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


def patch_job_to_match_spec(builder: StatusBuilder, run: ActiveRun) -> PatchJob | None:
    """Applies when the Job differs from the resource. It undoes no suspension but the operator's own."""
    spec = run.resource["spec"]
    wanted = {"activeDeadlineSeconds": spec.get("activeDeadlineSeconds")}
    if not queue_of(run.job) and not is_held_by_another(run.job):
        wanted["suspend"] = spec.get("suspend", False)
    changes = {name: value for name, value in wanted.items() if run.job["spec"].get(name) != value}
    annotations = {OWN_SUSPENSION_ANNOTATION: json.dumps(changes["suspend"])} if "suspend" in changes else {}
    return PatchJob(run.job["metadata"]["name"], uid_of(run.job), changes, annotations) if changes else None
