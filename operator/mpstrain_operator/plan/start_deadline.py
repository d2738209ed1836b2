"""Enforces `spec.startDeadlineSeconds`. A Job has a deadline for finishing, but none for starting."""

from datetime import datetime, timedelta

from mpstrain.api.errors import Reason
from mpstrain.api.status import ConditionType, Phase
from mpstrain_operator.objects import Object, true_condition, uid_of
from mpstrain_operator.plan.model import Cause, DeleteJob
from mpstrain_operator.plan.status_builder import ActiveRun, StatusBuilder


def fail_if_missed(builder: StatusBuilder, run: ActiveRun) -> DeleteJob | None:
    """Fails a run whose trainer has not started in time, and deletes its Job so that it cannot start later."""
    deadline = deadline_with_job(builder, run)
    if deadline is None or builder.now < deadline:
        return None
    started = builder.condition(ConditionType.STARTED)
    fail(builder, run.resource, Cause(started.reason, started.message))
    return DeleteJob(run.job["metadata"]["name"], uid_of(run.job))


def deadline_with_job(builder: StatusBuilder, run: ActiveRun) -> datetime | None:
    """Returns the deadline if its clock is running, which it is not while the Job is suspended or queued."""
    if builder.status.start_time or run.job["spec"].get("suspend") or true_condition(run.job, "Suspended"):
        return None
    # Kubernetes sets the Job's start time anew at each resume and each admission.
    job_started = run.job.get("status", {}).get("startTime")
    return deadline_after(datetime.fromisoformat(job_started), run.resource) if job_started else None


def deadline_after(wait_began: datetime, resource: Object) -> datetime | None:
    seconds = resource["spec"].get("startDeadlineSeconds")
    return wait_began + timedelta(seconds=seconds) if seconds else None


def fail(builder: StatusBuilder, resource: Object, obstacle: Cause) -> None:
    """Ends the run, with a message that names what it was waiting for."""
    seconds = resource["spec"]["startDeadlineSeconds"]
    builder.update(usage=builder.status.usage and builder.status.usage.model_copy(update={"held_since": None}))
    message = f"the trainer did not start in {seconds} s. {obstacle.reason}: {obstacle.message}"
    builder.set_phase(Phase.FAILED, Cause(Reason.START_DEADLINE_EXCEEDED, message))
