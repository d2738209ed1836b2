"""Decides whether a run is over, with which outcome, and when its Job is deleted.

A complete Job is not enough for success: a run that asked for MPS also needs the evidence that MPS was in effect. The
Job's own `ttlSecondsAfterFinished` is never set, because it could remove the pod before its evidence was stored.
"""

from datetime import datetime, timedelta

from mpstrain.api.errors import ExitCode, Reason
from mpstrain.api.status import ConditionType, Phase, Status
from mpstrain_operator.objects import Object, is_being_deleted, true_condition, uid_of
from mpstrain_operator.plan.current_pod import is_lingering
from mpstrain_operator.plan.model import Cause, DeleteJob, Plan
from mpstrain_operator.plan.pods import Pod
from mpstrain_operator.plan.status_builder import StatusBuilder


def end_if_over(builder: StatusBuilder, job: Object | None, pod: Pod | None) -> None:
    """Sets a final phase if the Job has finished, or if it never will."""
    exit_code = builder.status.pod.exit_code if builder.status.pod else None
    last_failure = builder.status.last_failure
    job_is_gone = job is None or is_being_deleted(job)
    # Where the Job cannot give the outcome, the trainer's exit code gives it.
    job_cannot_finish = job_is_gone or is_lingering(pod, builder.now)
    trainer_refused = exit_code in (ExitCode.BAD_INPUT, ExitCode.PROBE_REFUSED)

    if (job and true_condition(job, "Complete")) or (job_cannot_finish and exit_code == ExitCode.COMPLETED):
        # If the Job has counted a new failure, the pod in the status may not be the one that completed.
        same_attempt = _failures(builder, job) == builder.stored.retries
        if not (exit_code == ExitCode.COMPLETED or (exit_code is None and same_attempt)):
            _discard_evidence(builder)
        _end_completed_run(builder)
    elif full := _full_claim(builder.status, pod):
        builder.set_phase(Phase.FAILED, full)
    elif job and (failed := true_condition(job, "Failed")):
        builder.set_phase(Phase.FAILED, _cause_of_job_failure(builder.status, job, failed))
    elif last_failure and pod and pod.was_evicted_in_vain:
        # The Job counts no pod that stopped when told to, so it would make one after another for ever.
        builder.set_phase(Phase.FAILED, Cause(last_failure.reason, last_failure.message))
    elif last_failure and ((job_cannot_finish and trainer_refused) or _daemon_never_worked(builder.status, pod)):
        builder.set_phase(Phase.FAILED, Cause(last_failure.reason, last_failure.message))
    elif job_is_gone:
        message = "the Job was deleted. A run never trains twice; go on with `kubectl mpstrain retry`."
        builder.set_phase(Phase.FAILED, Cause(Reason.JOB_DELETED, message))


def count_retries(builder: StatusBuilder, job: Object | None, pod: Pod | None) -> None:
    """Counts the Job's failed pods, less the one whose failure ended the run and so was not retried."""
    job_failed = job and (true_condition(job, "Failed") or true_condition(job, "FailureTarget"))
    was_the_last = bool(job_failed or _full_claim(builder.status, pod))
    builder.update(retries=max(builder.stored.retries, _failures(builder, job) - was_the_last))


def _full_claim(status: Status, pod: Pod | None) -> Cause | None:
    """Returns the failure of a pod that filled its claim. Every retry would spend a GPU's time to fail alike."""
    failure, claim = status.last_failure, status.output and status.output.claim_name
    if not (pod and failure and claim and failure.pod == pod.name and pod.disk_is_full):
        return None
    advice = f"The claim {claim} is full. Enlarge it, and go on with `kubectl mpstrain retry`."
    return Cause(failure.reason, f"{advice} The trainer said: {failure.message}")


def _failures(builder: StatusBuilder, job: Object | None) -> int:
    return int(job.get("status", {}).get("failed", 0)) if job else builder.stored.retries


def _daemon_never_worked(status: Status, pod: Pod | None) -> bool:
    """Returns whether the daemon failed in a run that was never validated, and so has no work to lose.

    A sidecar that cannot start never fails its Job. A run that was validated before tries another pod instead.
    """
    if pod is None or status.validation_time or status.last_failure is None:
        return False
    return status.last_failure.pod == pod.name and pod.daemon_failure() is not None


def _discard_evidence(builder: StatusBuilder) -> None:
    for condition_type in (ConditionType.MPS_VALIDATED, ConditionType.REPLAY_INTACT):
        if builder.condition(condition_type).reason != Reason.NOT_REQUESTED:
            builder.set_condition(condition_type, None, Reason.NO_EVIDENCE, "the last pod was gone before it was read")


def _end_completed_run(builder: StatusBuilder) -> None:
    validated = builder.condition(ConditionType.MPS_VALIDATED)
    if builder.status.process_sharing != "mps" or validated.status == "True":
        builder.set_phase(Phase.SUCCEEDED, Cause(Reason.COMPLETED, "the trainer completed"))
    elif validated.status == "False":
        builder.set_phase(Phase.FAILED, Cause(validated.reason, validated.message))
    else:
        output, advice = builder.status.output, "Run it again."
        if output and output.claim_name:
            advice = f"See {output.path}/run_summary.json on claim {output.claim_name}."
        message = f"the Job completed, but no report shows that MPS was in effect. {advice}"
        builder.set_phase(Phase.FAILED, Cause(Reason.EVIDENCE_LOST, message))


def _cause_of_job_failure(status: Status, job: Object, failed: Object) -> Cause:
    if failed.get("reason") == "DeadlineExceeded":
        seconds = job["spec"].get("activeDeadlineSeconds")
        return Cause(Reason.DEADLINE_EXCEEDED, f"the run did not end within activeDeadlineSeconds ({seconds})")
    if status.last_failure:
        return Cause(status.last_failure.reason, status.last_failure.message)
    return Cause(Reason.JOB_FAILED, f"{failed.get('reason')}: {failed.get('message')}")


def plan_after_end(status: Status, resource: Object, job: Object | None, now: datetime) -> Plan:
    """Deletes an unfinished Job at once, and a finished one when the resource's time to live is up."""
    if job is None or is_being_deleted(job):
        return Plan(status)
    delete_job = DeleteJob(job["metadata"]["name"], uid_of(job))
    if not (true_condition(job, "Complete") or true_condition(job, "Failed")):
        # The operator ended the run, and its Job would go on holding the GPU.
        return Plan(status, delete_job)
    ttl = resource["spec"].get("ttlSecondsAfterFinished")
    if ttl is None or status.completion_time is None:
        return Plan(status)
    expiry = status.completion_time + timedelta(seconds=ttl)
    return Plan(status, delete_job) if now >= expiry else Plan(status, wake_at=expiry)
