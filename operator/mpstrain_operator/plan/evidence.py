"""Derives the conditions MpsDaemonReady, MpsValidated and ReplayIntact from what the trainer measured.

A condition is True only on evidence from the pod that the status describes. Without evidence it is Unknown.
"""

from mpstrain.contract.report.evidence import ProcessSharing, ReplayIngress, Shutdown
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import Report
from mpstrain.contract.resource.status import ConditionType, Evidence, StoredEvaluation, StoredProgress
from mpstrain_operator.objects import Object
from mpstrain_operator.plan import storage
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.pods import Pod


def reset(draft: Draft, resource: Object) -> None:
    """Clears the evidence for a new run or a new pod, because what one pod proved says nothing about the next."""
    draft.update(evidence=None)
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
    if not (draft.status.evidence and draft.status.evidence.replay):
        storage.check_first_progress(draft, report)
    _copy_measurements(draft, pod, report)
    if uses_mps:
        _set_mps_validated(draft, report)
    if report.replay_ingress and report.shutdown:
        _set_replay_intact(draft, report.replay_ingress, report.shutdown)


def _copy_measurements(draft: Draft, pod: Pod, report: Report) -> None:
    blocks = {"cuda_process_sharing": report.cuda_process_sharing, "replay": report.replay_ingress}
    dumped = {name: block.model_dump() for name, block in (blocks | {"shutdown": report.shutdown}).items() if block}
    draft.update(evidence=Evidence.model_validate(dumped | {"pod_uid": pod.uid}))
    if progress := report.progress:
        if draft.status.progress is None or draft.status.progress.iteration != progress.iteration:
            draft.update(last_progress_time=draft.now)
        draft.update(progress=StoredProgress(**dict(progress), summary=f"{progress.iteration}/{progress.total}"))
    if report.evaluation:
        draft.update(evaluation=StoredEvaluation(**dict(report.evaluation)))
    output = draft.status.output
    # An older checkpoint is taken only with progress, by which time a loss has been noticed.
    if output and report.last_checkpoint and (progress or report.last_checkpoint >= (output.last_checkpoint or "")):
        latest = {"last_checkpoint": report.last_checkpoint, "policy_sha256": report.policy_sha256}
        draft.update(output=output.model_copy(update=latest))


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


def _set_mps_validated(draft: Draft, report: Report) -> None:
    sharing, error = report.cuda_process_sharing, report.error
    if sharing and sharing.validated and not _is_consistent(sharing):
        message = "the report claims validation, but its own measurements do not bear that out"
        draft.set_condition(ConditionType.MPS_VALIDATED, False, Reason.INCONSISTENT_EVIDENCE, message)
    elif sharing and sharing.validated:
        draft.update(validation_time=draft.status.validation_time or draft.now)
        if error and error.reason == Reason.MPS_LOST:
            draft.set_condition(ConditionType.MPS_VALIDATED, False, error.reason, error.message)
        else:
            draft.set_condition(ConditionType.MPS_VALIDATED, True, Reason.VALIDATED, sharing.remarks())
    elif sharing and error and "failed" in sharing.checks.values():
        draft.set_condition(ConditionType.MPS_VALIDATED, False, error.reason, error.message)
    else:
        draft.set_condition(ConditionType.MPS_VALIDATED, None, Reason.NO_EVIDENCE)


def _is_consistent(sharing: ProcessSharing) -> bool:
    """Returns whether the probe's own measurements bear out its claim that MPS was validated."""
    checks = sharing.checks
    return bool(
        sharing.configured == sharing.effective == "mps"
        and sharing.learner_gpu_uuid
        and sharing.learner_gpu_uuid == sharing.collector_gpu_uuid
        and sharing.server_pid
        and sharing.learner_pid
        and sharing.collector_pid not in (None, 0, sharing.learner_pid)
        and checks.get("topology") == checks.get("gpu") == checks.get("daemon") == checks.get("context") == "passed"
        and {checks.get("attribute"), checks.get("clients")} in ({"passed"}, {"passed", "unavailable"})
    )


def _set_replay_intact(draft: Draft, replay: ReplayIngress, shutdown: Shutdown) -> None:
    counts = f"{replay.published_sequence} chunks were published and {replay.release_sequence} released"
    for broken, reason, message in (
        (replay.dropped_batches, Reason.BATCHES_DROPPED, f"a fault dropped {replay.dropped_batches} chunks"),
        (replay.early_returns, Reason.EARLY_RETURNS, f"a fault abandoned {replay.early_returns} writes"),
        (replay.published_sequence != replay.release_sequence, Reason.SEQUENCE_MISMATCH, counts),
        (replay.occupancy, Reason.INGRESS_NOT_DRAINED, f"{replay.occupancy} chunks were left in the ingress"),
        (shutdown.cleanup_errors, Reason.CLEANUP_FAILED, "; ".join(shutdown.cleanup_errors)),
    ):
        if broken:
            draft.set_condition(ConditionType.REPLAY_INTACT, False, reason, message)
            return
    draft.set_condition(ConditionType.REPLAY_INTACT, True, Reason.INTACT, counts)
