"""Decides whether a run is over, and with which outcome.

A complete Job is not enough for success: a run that asked for MPS also needs the evidence that MPS was in effect.
"""

from mpstrain.contract.report.errors import ExitCode
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import ConditionType, Phase, Status
from mpstrain_operator.objects import Object, is_being_deleted, true_condition
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Cause
from mpstrain_operator.plan.pods import Pod
from mpstrain_operator.plan.replacement import is_lingering


def end_if_over(draft: Draft, job: Object | None, pod: Pod | None) -> None:
    """Sets a final phase if the Job has finished, or if it never will."""
    exit_code = draft.status.pod.exit_code if draft.status.pod else None
    last_failure = draft.status.last_failure
    job_is_gone = job is None or is_being_deleted(job)
    # Where the Job cannot give the outcome, the trainer's exit code gives it.
    job_cannot_finish = job_is_gone or is_lingering(pod, draft.now)
    trainer_refused = exit_code in (ExitCode.BAD_INPUT, ExitCode.PROBE_REFUSED)

    if (job and true_condition(job, "Complete")) or (job_cannot_finish and exit_code == ExitCode.COMPLETED):
        # If the Job has counted a new failure, the pod in the status may not be the one that completed.
        same_attempt = _failures(draft, job) == draft.stored.retries
        if not (exit_code == ExitCode.COMPLETED or (exit_code is None and same_attempt)):
            _discard_evidence(draft)
        _end_completed_run(draft)
    elif full := _full_claim(draft.status, pod):
        draft.set_phase(Phase.FAILED, full)
    elif job and (failed := true_condition(job, "Failed")):
        draft.set_phase(Phase.FAILED, _cause_of_job_failure(draft.status, job, failed))
    elif last_failure and pod and pod.was_evicted_in_vain:
        # The Job counts no pod that stopped when told to, so it would make one after another for ever.
        draft.set_phase(Phase.FAILED, Cause(last_failure.reason, last_failure.message))
    elif last_failure and ((job_cannot_finish and trainer_refused) or _daemon_never_worked(draft.status, pod)):
        draft.set_phase(Phase.FAILED, Cause(last_failure.reason, last_failure.message))
    elif job_is_gone:
        message = "the Job was deleted. A run never trains twice; go on with `kubectl mpstrain retry`."
        draft.set_phase(Phase.FAILED, Cause(Reason.JOB_DELETED, message))


def count_retries(draft: Draft, job: Object | None, pod: Pod | None) -> None:
    """Counts the Job's failed pods, less the one whose failure ended the run and so was not retried."""
    job_failed = job and (true_condition(job, "Failed") or true_condition(job, "FailureTarget"))
    was_the_last = bool(job_failed or _full_claim(draft.status, pod))
    draft.update(retries=max(draft.stored.retries, _failures(draft, job) - was_the_last))


def _full_claim(status: Status, pod: Pod | None) -> Cause | None:
    """Returns the failure of a pod that filled its claim. Every retry would spend a GPU's time to fail alike."""
    failure, claim = status.last_failure, status.output and status.output.claim_name
    if not (pod and failure and claim and failure.pod == pod.name and pod.disk_is_full):
        return None
    advice = f"The claim {claim} is full. Enlarge it, and go on with `kubectl mpstrain retry`."
    return Cause(failure.reason, f"{advice} The trainer said: {failure.message}")


def _failures(draft: Draft, job: Object | None) -> int:
    return int(job.get("status", {}).get("failed", 0)) if job else draft.stored.retries


def _daemon_never_worked(status: Status, pod: Pod | None) -> bool:
    """Returns whether the daemon failed in a run that was never validated, and so has no work to lose.

    A sidecar that cannot start never fails its Job. A run that was validated before tries another pod instead.
    """
    if pod is None or status.validation_time or status.last_failure is None:
        return False
    return status.last_failure.pod == pod.name and pod.daemon_failure() is not None


def _discard_evidence(draft: Draft) -> None:
    for condition_type in (ConditionType.MPS_VALIDATED, ConditionType.REPLAY_INTACT):
        if draft.condition(condition_type).reason != Reason.NOT_REQUESTED:
            draft.set_condition(condition_type, None, Reason.NO_EVIDENCE, "the last pod was gone before it was read")


def _end_completed_run(draft: Draft) -> None:
    validated = draft.condition(ConditionType.MPS_VALIDATED)
    if draft.status.process_sharing != "mps" or validated.status == "True":
        draft.set_phase(Phase.SUCCEEDED, Cause(Reason.COMPLETED, "the trainer completed"))
    elif validated.status == "False":
        draft.set_phase(Phase.FAILED, Cause(validated.reason, validated.message))
    else:
        output, advice = draft.status.output, "Run it again."
        if output and output.claim_name:
            advice = f"See {output.path}/run_summary.json on claim {output.claim_name}."
        message = f"the Job completed, but no report shows that MPS was in effect. {advice}"
        draft.set_phase(Phase.FAILED, Cause(Reason.EVIDENCE_LOST, message))


def _cause_of_job_failure(status: Status, job: Object, failed: Object) -> Cause:
    if failed.get("reason") == "DeadlineExceeded":
        seconds = job["spec"].get("activeDeadlineSeconds")
        return Cause(Reason.DEADLINE_EXCEEDED, f"the run did not end within activeDeadlineSeconds ({seconds})")
    if status.last_failure:
        return Cause(status.last_failure.reason, status.last_failure.message)
    return Cause(Reason.JOB_FAILED, f"{failed.get('reason')}: {failed.get('message')}")
