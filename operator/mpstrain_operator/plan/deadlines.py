"""The start deadline and the TTL. The active deadline is the Job's own."""

from datetime import datetime, timedelta

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import Phase, Status
from mpstrain_operator.objects import Object, true_condition
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Plan, Why, Write


def start_due(draft: Draft, run: Object, since: datetime) -> datetime | None:
    seconds = run["spec"].get("startDeadlineSeconds")
    return since + timedelta(seconds=seconds) if seconds and not draft.status.start_time else None


def miss_start(draft: Draft, run: Object, why: Why) -> None:
    message = f"the trainer did not start in {run['spec']['startDeadlineSeconds']} s. {why.reason}: {why.message}"
    draft.enter(Phase.FAILED, Why(Reason.START_DEADLINE_EXCEEDED, message))


def after_the_end(status: Status, run: Object, job: Object | None, now: datetime) -> Plan:
    """The Job's own TTL is never used: it could remove the pod before its evidence was stored."""
    if job is None or "deletionTimestamp" in job["metadata"]:
        return Plan(status)
    if not (true_condition(job, "Complete") or true_condition(job, "Failed")):
        # The run was ended by us, and its Job would go on holding the GPU.
        return Plan(status, Write.DELETE_JOB)
    ttl = run["spec"].get("ttlSecondsAfterFinished")
    if ttl is None or status.completion_time is None:
        return Plan(status)
    due = status.completion_time + timedelta(seconds=ttl)
    return Plan(status, Write.DELETE_JOB) if now >= due else Plan(status, wake_at=due)
