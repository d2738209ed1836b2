"""Fails a run that does not start in time. A Job has a deadline for finishing, but none for starting.

`spec.startDeadlineSeconds` counts all waiting but that in a queue or a suspension. The chart's limit for all else
counts only the time with a GPU, since waiting for a free one is no fault.
"""

from datetime import datetime, timedelta

from mpstrain.api.errors import Reason
from mpstrain.api.status import ConditionType, Phase, StartWait
from mpstrain_operator.objects import Object, true_condition, uid_of
from mpstrain_operator.plan.model import Cause, DeleteJob
from mpstrain_operator.plan.status_builder import ActiveRun, StatusBuilder


def count_wait(builder: StatusBuilder, run: ActiveRun) -> None:
    """Adds the waits up, because Kubernetes sets the Job's start time anew at each resume and each admission."""
    if builder.status.start_time or not run.resource["spec"].get("startDeadlineSeconds"):
        return
    wait, suspended = builder.status.start_wait or StartWait(), true_condition(run.job, "Suspended")
    job_started = run.job.get("status", {}).get("startTime")
    if run.job["spec"].get("suspend") or suspended or not job_started:
        if wait.since:
            changed = (suspended or {}).get("lastTransitionTime")
            waited = (datetime.fromisoformat(changed) if changed else builder.now) - wait.since
            seconds = wait.earlier_seconds + max(0, int(waited.total_seconds()))
            builder.update(start_wait=StartWait(earlier_seconds=seconds))
    else:
        builder.update(start_wait=wait.model_copy(update={"since": datetime.fromisoformat(job_started)}))


def fail_if_missed(builder: StatusBuilder, run: ActiveRun) -> DeleteJob | None:
    """Fails a run whose trainer has not started in time, and deletes its Job so that it cannot start later."""
    deadline = deadline_with_job(builder, run)
    if deadline is None or builder.now < deadline:
        return None
    started = builder.condition(ConditionType.STARTED)
    fail(builder, _allowed_seconds(builder, run), Cause(started.reason, started.message))
    return DeleteJob(run.job["metadata"]["name"], uid_of(run.job))


def deadline_with_job(builder: StatusBuilder, run: ActiveRun) -> datetime | None:
    """Returns the deadline if its clock is running."""
    status, seconds = builder.status, _allowed_seconds(builder, run)
    if seconds is None:
        return None
    if "startDeadlineSeconds" in run.resource["spec"] and not status.start_time:
        wait = status.start_wait
        return wait.since + timedelta(seconds=seconds - wait.earlier_seconds) if wait and wait.since else None
    usage, pod = status.usage, run.pod
    if not (usage and usage.held_since and usage.counted_until and pod) or pod.trainer_started_at or pod.deleting:
        return None
    if status.start_time:
        return usage.held_since + timedelta(seconds=seconds)
    return usage.counted_until + timedelta(seconds=seconds - usage.gpu_seconds)


def _allowed_seconds(builder: StatusBuilder, run: ActiveRun) -> int | None:
    """A run's own deadline is for its first start. A later pod has the chart's limit, or that deadline if longer."""
    own: int | None = run.resource["spec"].get("startDeadlineSeconds")
    charts = run.observed.gpu_start_seconds
    return charts and max(charts, own or 0) if builder.status.start_time else own or charts


def deadline_after(wait_began: datetime, resource: Object) -> datetime | None:
    seconds = resource["spec"].get("startDeadlineSeconds")
    return wait_began + timedelta(seconds=seconds) if seconds else None


def fail(builder: StatusBuilder, seconds: int | None, obstacle: Cause) -> None:
    """Ends the run, with a message that names what it was waiting for."""
    builder.update(usage=builder.status.usage and builder.status.usage.model_copy(update={"held_since": None}))
    message = f"the trainer did not start in {seconds} s. {obstacle.reason}: {obstacle.message}"
    builder.set_phase(Phase.FAILED, Cause(Reason.START_DEADLINE_EXCEEDED, message))
