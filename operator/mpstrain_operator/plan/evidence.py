"""From what the trainer measured to the three conditions about it. With no evidence, they are Unknown."""

from mpstrain.contract.report.evidence import ProcessSharing, ReplayIngress, Shutdown
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import Report
from mpstrain.contract.resource.status import ConditionType as Kind
from mpstrain.contract.resource.status import Evidence, StoredEvaluation, StoredProgress
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.pods import Pod


def forget(draft: Draft, *, probe_only: bool) -> None:
    """For a new run or a new pod: what another pod proved says nothing about this one."""
    draft.set(evidence=None)
    for kind in (Kind.MPS_DAEMON_READY, Kind.MPS_VALIDATED):
        if draft.status.process_sharing == "none":
            draft.judge(kind, False, Reason.NOT_REQUESTED, "this run does not ask for MPS")
        else:
            draft.judge(kind, None, Reason.NO_EVIDENCE)
    draft.judge(Kind.REPLAY_INTACT, None, Reason.NOT_REQUESTED if probe_only else Reason.NO_EVIDENCE)


def absorb(draft: Draft, pod: Pod, live: bytes | None) -> None:
    report, uses_mps = pod.report(live), draft.status.process_sharing == "mps"
    if uses_mps:
        _judge_daemon(draft, pod, report)
    if report is None or not (pod.ending or _is_news(draft, report)):
        return
    blocks = {"cuda_process_sharing": report.cuda_process_sharing, "replay": report.replay_ingress}
    dumped = {name: block.model_dump() for name, block in (blocks | {"shutdown": report.shutdown}).items() if block}
    draft.set(evidence=Evidence.model_validate(dumped | {"pod_uid": pod.uid}))
    if progress := report.progress:
        draft.set(progress=StoredProgress(**dict(progress), summary=f"{progress.iteration}/{progress.total}"))
    if report.evaluation:
        draft.set(evaluation=StoredEvaluation(**dict(report.evaluation)))
    if draft.status.output and report.last_checkpoint:
        latest = {"last_checkpoint": report.last_checkpoint, "policy_sha256": report.policy_sha256}
        draft.set(output=draft.status.output.model_copy(update=latest))
    if uses_mps:
        _judge_probe(draft, report)
    if report.replay_ingress and report.shutdown:
        _judge_replay(draft, report.replay_ingress, report.shutdown)


def _is_news(draft: Draft, report: Report) -> bool:
    """A live report only ever moves the status forward, so that two operators cannot fight over it."""
    status = draft.status
    if status.pod and status.pod.exit_code is not None:
        return False
    if not (status.evidence and status.evidence.cuda_process_sharing):
        return True
    if not report.progress:
        return False
    return not (status.evidence.replay and status.progress) or report.progress.iteration > status.progress.iteration


def _judge_daemon(draft: Draft, pod: Pod, report: Report | None) -> None:
    if failure := pod.daemon_failure():
        draft.judge(Kind.MPS_DAEMON_READY, False, *failure)
        return
    # The kubelet starts the trainer only after the sidecar's startup probe, and `mps run` likewise.
    sidecar = pod.containers.get("mps")
    ready = (sidecar.get("started") or pod.trainer_started) if sidecar else report
    if ready and draft.verdict(Kind.MPS_DAEMON_READY)[0] == "Unknown":
        draft.judge(Kind.MPS_DAEMON_READY, True, Reason.SERVER_READY, "the daemon had a live server")


def _judge_probe(draft: Draft, report: Report) -> None:
    sharing, error = report.cuda_process_sharing, report.error
    if sharing and sharing.validated and not _is_consistent(sharing):
        message = "the report claims validation, but its own measurements do not bear that out"
        draft.judge(Kind.MPS_VALIDATED, False, Reason.INCONSISTENT_EVIDENCE, message)
    elif sharing and sharing.validated:
        draft.set(validation_time=draft.status.validation_time or draft.now)
        if error and error.reason == Reason.MPS_LOST:
            draft.judge(Kind.MPS_VALIDATED, False, error.reason, error.message)
        else:
            draft.judge(Kind.MPS_VALIDATED, True, Reason.VALIDATED, sharing.remarks())
    elif sharing and error and "failed" in sharing.checks.values():
        draft.judge(Kind.MPS_VALIDATED, False, error.reason, error.message)
    else:
        draft.judge(Kind.MPS_VALIDATED, None, Reason.NO_EVIDENCE)


def _is_consistent(sharing: ProcessSharing) -> bool:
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


def _judge_replay(draft: Draft, replay: ReplayIngress, shutdown: Shutdown) -> None:
    counts = f"{replay.published_sequence} chunks were published and {replay.release_sequence} released"
    for broken, reason, message in (
        (replay.dropped_batches, Reason.BATCHES_DROPPED, f"a fault dropped {replay.dropped_batches} chunks"),
        (replay.early_returns, Reason.EARLY_RETURNS, f"a fault abandoned {replay.early_returns} writes"),
        (replay.published_sequence != replay.release_sequence, Reason.SEQUENCE_MISMATCH, counts),
        (replay.occupancy, Reason.INGRESS_NOT_DRAINED, f"{replay.occupancy} chunks were left in the ingress"),
        (shutdown.cleanup_errors, Reason.CLEANUP_FAILED, "; ".join(shutdown.cleanup_errors)),
    ):
        if broken:
            draft.judge(Kind.REPLAY_INTACT, False, reason, message)
            return
    draft.judge(Kind.REPLAY_INTACT, True, Reason.INTACT, counts)
