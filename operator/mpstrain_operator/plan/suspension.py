"""`spec.suspend`, and Kueue, which owns the Job's `suspend` once the Job has a queue label."""

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import ConditionType, Phase
from mpstrain_operator.objects import QUEUE_LABEL, Object
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Why


def job_patch(run: Object, job: Object) -> Object | None:
    """The few fields of a live Job that follow the run."""
    wanted = {"activeDeadlineSeconds": run["spec"].get("activeDeadlineSeconds")}
    if not _queue(job):
        wanted["suspend"] = run["spec"].get("suspend", False)
    return {name: value for name, value in wanted.items() if job["spec"].get(name) != value} or None


def judge(draft: Draft, run: Object, job: Object, *, has_pod: bool) -> tuple[Phase, Why] | None:
    """The phase of a run that is held back, once its pod has ended."""
    asked, queue = run["spec"].get("suspend", False), _queue(job)
    held = job["spec"].get("suspend", False)
    if queue and asked:
        message = "spec.suspend does not apply to a queued run. Set spec.active: false on its Kueue Workload."
        draft.judge(ConditionType.SUSPENDED, False, Reason.MANAGED_BY_QUEUE, message)
    elif asked and held and not has_pod:
        why = Why(Reason.SUSPENDED, "set spec.suspend to false to go on")
        draft.judge(ConditionType.SUSPENDED, True, *why)
        return Phase.SUSPENDED, why
    elif asked:
        draft.judge(ConditionType.SUSPENDED, False, Reason.SUSPENDING, "the pod has not ended yet")
    else:
        draft.judge(ConditionType.SUSPENDED, False, Reason.NOT_SUSPENDED)
    if queue and held and not has_pod:
        return Phase.QUEUED, Why(Reason.QUEUED, f"Kueue has not admitted the Job from queue {queue}")
    return None


def _queue(job: Object) -> str | None:
    # From the live Job, because a namespace's default queue adds the label there.
    queue: str | None = job["metadata"].get("labels", {}).get(QUEUE_LABEL)
    return queue
