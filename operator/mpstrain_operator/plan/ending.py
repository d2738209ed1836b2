"""Whether a run is over, and how."""

from datetime import datetime, timedelta

from mpstrain.contract.report.errors import ExitCode
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import ConditionType, Phase
from mpstrain_operator.objects import Object, moment, true_condition
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Why
from mpstrain_operator.plan.pods import Pod

# How long the pod may outlive its trainer. The sidecar needs a few seconds to stop its daemon.
_LINGER = timedelta(seconds=20)


def overdue_at(pod: Pod | None) -> datetime | None:
    """When to stop waiting for a pod whose trainer has ended: an injected container may never exit."""
    if pod and pod.ending and pod.trainer_started and not pod.over and not pod.leaving:
        return moment(pod.ending["finishedAt"]) + _LINGER
    return None


def decide(draft: Draft, job: Object | None, pod: Pod | None, *, same_attempt: bool) -> None:
    """`same_attempt` is false if the Job has had a pod that we never saw."""
    status, due = draft.status, overdue_at(pod)
    exit_code = status.pod.exit_code if status.pod else None
    stuck, lost = due is not None and draft.now >= due, job is None or "deletionTimestamp" in job["metadata"]
    if (job and true_condition(job, "Complete")) or ((stuck or lost) and exit_code == ExitCode.COMPLETED):
        _succeed(draft, exit_code == ExitCode.COMPLETED or (exit_code is None and same_attempt))
    elif job and (failed := true_condition(job, "Failed")):
        draft.enter(Phase.FAILED, _job_failure(draft, job, failed))
    elif status.last_failure and (
        ((stuck or lost) and exit_code in (ExitCode.BAD_INPUT, ExitCode.PROBE_REFUSED))
        # A sidecar that cannot start never fails its Job. Only a run with work to lose tries another pod.
        or (pod and pod.daemon_failure() and not status.validation_time and status.last_failure.pod == pod.name)
    ):
        draft.enter(Phase.FAILED, Why(status.last_failure.reason, status.last_failure.message))
    elif lost:
        message = "the Job was deleted. A run never trains twice; go on in a new one, with spec.initFrom."
        draft.enter(Phase.FAILED, Why(Reason.JOB_DELETED, message))


def _succeed(draft: Draft, evidence_is_current: bool) -> None:
    if not evidence_is_current:
        for kind in (ConditionType.MPS_VALIDATED, ConditionType.REPLAY_INTACT):
            if draft.verdict(kind)[1] != Reason.NOT_REQUESTED:
                draft.judge(kind, None, Reason.NO_EVIDENCE, "the last pod was gone before it was read")
    truth, reason, message = draft.verdict(ConditionType.MPS_VALIDATED)
    if draft.status.process_sharing != "mps" or truth == "True":
        draft.enter(Phase.SUCCEEDED, Why(Reason.COMPLETED, "the trainer completed"))
    elif truth == "False":
        draft.enter(Phase.FAILED, Why(reason, message))
    else:
        output = draft.status.output
        stored = output and output.claim_name
        where = f"See {output.path}/run_summary.json on claim {stored}." if output and stored else "Run it again."
        message = f"the Job completed, but no report shows that MPS was in effect. {where}"
        draft.enter(Phase.FAILED, Why(Reason.EVIDENCE_LOST, message))


def _job_failure(draft: Draft, job: Object, failed: Object) -> Why:
    if failed.get("reason") == "DeadlineExceeded":
        seconds = job["spec"].get("activeDeadlineSeconds")
        return Why(Reason.DEADLINE_EXCEEDED, f"the run did not end within activeDeadlineSeconds ({seconds})")
    if last := draft.status.last_failure:
        return Why(last.reason, last.message)
    return Why(Reason.JOB_FAILED, f"{failed.get('reason')}: {failed.get('message')}")
