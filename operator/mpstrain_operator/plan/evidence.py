"""Derives the conditions MpsDaemonReady, MpsValidated and ReplayIntact from what the trainer measured.

A condition is True only on evidence from the pod that the status describes. Without evidence it is Unknown.
"""

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import Report
from mpstrain.contract.resource.status import ConditionType, Evidence, StoredEvaluation, StoredProgress
from mpstrain_operator.objects import Object
from mpstrain_operator.plan import members, storage, verdicts
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.pods import Pod


def reset(draft: Draft, resource: Object) -> None:
    """Clears the evidence for a new run or a new pod, because what one pod proved says nothing about the next."""
    draft.update(evidence=None)
    members.reset(draft, resource)
    for condition_type in (ConditionType.MPS_DAEMON_READY, ConditionType.MPS_VALIDATED):
        if draft.status.process_sharing == "none":
            draft.set_condition(condition_type, False, Reason.NOT_REQUESTED, "this run does not ask for MPS")
        else:
            draft.set_condition(condition_type, None, Reason.NO_EVIDENCE)
    probe_only = resource["spec"].get("probeOnly", False)
    draft.set_condition(ConditionType.REPLAY_INTACT, None, Reason.NOT_REQUESTED if probe_only else Reason.NO_EVIDENCE)


def record(draft: Draft, pod: Pod, live_report: bytes | None) -> None:
    """Takes the pod's report into the status, and sets the three conditions from it."""
    report, uses_mps = pod.report(live_report), draft.status.process_sharing == "mps"
    if uses_mps:
        _set_daemon_ready(draft, pod, report)
    if report is None or not (pod.termination or _is_newer(draft, report)):
        return
    storage.check_for_lost_progress(draft, report)
    _copy_measurements(draft, pod, report)
    members.record(draft, report)
    names = [member.name for member in draft.status.members or ()]
    if uses_mps:
        validated = verdicts.mps_validated(report, names)
        draft.set_verdict(ConditionType.MPS_VALIDATED, validated)
        if validated.reason in (Reason.VALIDATED, Reason.MPS_LOST):
            draft.update(validation_time=draft.status.validation_time or draft.now)
    if report.shutdown and report.replay_ingress:
        draft.set_verdict(ConditionType.REPLAY_INTACT, verdicts.replay_intact(report, names))


def _copy_measurements(draft: Draft, pod: Pod, report: Report) -> None:
    blocks = {"cuda_process_sharing": report.cuda_process_sharing, "replay": report.replay_ingress}
    dumped = {name: block.model_dump() for name, block in (blocks | {"shutdown": report.shutdown}).items() if block}
    draft.update(evidence=Evidence.model_validate(dumped | {"pod_uid": pod.uid}))
    if progress := report.progress:
        if draft.status.progress is None or draft.status.progress.iteration != progress.iteration:
            draft.update(last_progress_time=draft.now)
        draft.update(progress=StoredProgress.of(progress))
    if report.evaluation:
        draft.update(evaluation=StoredEvaluation(**dict(report.evaluation)))
    if output := draft.status.output:
        draft.update(output=output.model_copy(update=storage.newer_checkpoint(output.last_checkpoint, report)))


def _is_newer(draft: Draft, report: Report) -> bool:
    """Returns whether a live report moves the status forward. Two operators would otherwise fight over it."""
    status = draft.status
    if status.pod and status.pod.exit_code is not None:
        return False
    if not (status.evidence and status.evidence.cuda_process_sharing):
        return True
    if not report.progress:
        return False
    return not (status.evidence.replay and status.progress) or report.progress.iteration > status.progress.iteration


def _set_daemon_ready(draft: Draft, pod: Pod, report: Report | None) -> None:
    if failure := pod.daemon_failure():
        draft.set_condition(ConditionType.MPS_DAEMON_READY, False, *failure)
        return
    # The kubelet starts the trainer only after the sidecar's startup probe, and `mps run` waits likewise.
    sidecar = pod.containers.get("mps")
    ready = (sidecar.get("started") or pod.trainer_started_at) if sidecar else report
    if ready and draft.condition(ConditionType.MPS_DAEMON_READY).status == "Unknown":
        draft.set_condition(ConditionType.MPS_DAEMON_READY, True, Reason.SERVER_READY, "the daemon had a live server")
