"""Derives the conditions MpsDaemonReady, MpsValidated and ReplayIntact, and `status.members`, from a report.

A condition is True only on evidence from the pod that the status describes. Without evidence it is Unknown. A pack
passes only if the report has every member of the spec, and each of them passes as a run alone would.
"""

from collections.abc import Callable
from typing import get_args

from mpstrain.api.errors import Reason
from mpstrain.api.packs import MemberReport, unfold
from mpstrain.api.report import Check, CheckResult, ProcessSharing, Report
from mpstrain.api.status import ConditionType, Evidence, MemberStatus, Phase, StoredEvaluation, StoredProgress
from mpstrain_operator.objects import Object
from mpstrain_operator.plan import storage
from mpstrain_operator.plan.pods import Pod
from mpstrain_operator.plan.status_builder import NewCondition, StatusBuilder

_PHASE_OF_STATE = {"running": Phase.RUNNING, "completed": Phase.SUCCEEDED, "failed": Phase.FAILED}
_OF_ONE_POD = dict.fromkeys(("reason", "message", "learner_pid", "collector_pid")) | {"phase": Phase.PENDING}

_WORST_FIRST = ("failed", None, "unavailable", "passed")

_NO_EVIDENCE = NewCondition("Unknown", Reason.NO_EVIDENCE, "")


def reset(builder: StatusBuilder, resource: Object) -> None:
    """Clears the evidence for a new run or a new pod, because what one pod proved says nothing about the next."""
    builder.update(evidence=None)
    _reset_members(builder, resource)
    for condition_type in (ConditionType.MPS_DAEMON_READY, ConditionType.MPS_VALIDATED):
        if builder.status.process_sharing == "none":
            builder.set_condition(condition_type, False, Reason.NOT_REQUESTED, "this run does not ask for MPS")
        else:
            builder.set_condition(condition_type, None, Reason.NO_EVIDENCE)
    probe_only = resource["spec"].get("probeOnly", False)
    builder.set_condition(ConditionType.REPLAY_INTACT, None, Reason.NOT_REQUESTED if probe_only else Reason.NO_EVIDENCE)


def record(builder: StatusBuilder, pod: Pod, live_report: bytes | None) -> None:
    """Takes the pod's report into the status, and sets the three conditions from it."""
    report, uses_mps = pod.report(live_report), builder.status.process_sharing == "mps"
    if uses_mps:
        _set_daemon_ready(builder, pod, report)
    if report is None or not (pod.termination or _is_newer(builder, report)):
        return
    storage.check_for_lost_progress(builder, report)
    _copy_measurements(builder, pod, report)
    _record_members(builder, report)
    names = [member.name for member in builder.status.members or ()]
    if uses_mps:
        validated = mps_validated(report, names)
        builder.put_condition(ConditionType.MPS_VALIDATED, validated)
        if validated.reason in (Reason.VALIDATED, Reason.MPS_LOST):
            builder.update(validation_time=builder.status.validation_time or builder.now)
    if report.shutdown and report.replay_ingress:
        builder.put_condition(ConditionType.REPLAY_INTACT, replay_intact(report, names))


def _copy_measurements(builder: StatusBuilder, pod: Pod, report: Report) -> None:
    sharing = report.cuda_process_sharing
    if sharing and report.members:
        sharing = sharing.model_copy(update={"checks": _worst_checks(unfold(report))})
    blocks = {"cuda_process_sharing": sharing, "replay": report.replay_ingress, "shutdown": report.shutdown}
    dumped = {name: block.model_dump() for name, block in blocks.items() if block}
    builder.update(evidence=Evidence.model_validate(dumped | {"pod_uid": pod.uid}))
    if progress := report.progress:
        if builder.status.progress is None or builder.status.progress.iteration != progress.iteration:
            builder.update(last_progress_time=builder.now)
        builder.update(progress=StoredProgress.of(progress))
    if report.evaluation:
        builder.update(evaluation=StoredEvaluation(**dict(report.evaluation)))
    builder.update(measures=report.measures, warnings=report.warnings or builder.status.warnings)
    if output := builder.status.output:
        builder.update(output=output.model_copy(update=storage.newer_checkpoint(output.last_checkpoint, report)))


def _worst_checks(members: list[MemberReport]) -> dict[Check, CheckResult]:
    """A check that some member has yet to run is left out, unless another has failed it."""
    each = [(member.report.cuda_process_sharing or ProcessSharing()).checks for member in members]
    worst = {check: min((own.get(check) for own in each), key=_WORST_FIRST.index) for check in get_args(Check)}
    return {check: result for check, result in worst.items() if result}


def _is_newer(builder: StatusBuilder, report: Report) -> bool:
    """Returns whether a live report moves the status forward. Two operators would otherwise fight over it."""
    status = builder.status
    if status.pod and status.pod.exit_code is not None:
        return False
    if not (status.evidence and status.evidence.cuda_process_sharing):
        return True
    if not report.progress:
        return False
    return not (status.evidence.replay and status.progress) or report.progress.iteration > status.progress.iteration


def _set_daemon_ready(builder: StatusBuilder, pod: Pod, report: Report | None) -> None:
    if failure := pod.daemon_failure():
        builder.set_condition(ConditionType.MPS_DAEMON_READY, False, *failure)
        return
    # The kubelet starts the trainer only after the sidecar's startup probe, and `mps run` waits likewise.
    sidecar = pod.containers.get("mps")
    ready = (sidecar.get("started") or pod.trainer_started_at) if sidecar else report
    if ready and builder.condition(ConditionType.MPS_DAEMON_READY).status == "Unknown":
        builder.set_condition(ConditionType.MPS_DAEMON_READY, True, Reason.SERVER_READY, "the daemon had a live server")


def _reset_members(builder: StatusBuilder, resource: Object) -> None:
    """Lists the spec's members for a new pod. Those that have finished stay so, and the others keep their progress."""
    known = {member.name: member for member in builder.status.members or ()}
    listed = [
        known.get(name) or MemberStatus(name=name) for name in (m["name"] for m in resource["spec"].get("members", ()))
    ]
    fresh = [member if member.phase == Phase.SUCCEEDED else member.model_copy(update=_OF_ONE_POD) for member in listed]
    builder.update(members=fresh or None)


def _record_members(builder: StatusBuilder, pack: Report) -> None:
    reports = {member.name: member.report for member in unfold(pack)}
    updated = [_updated(old, reports[old.name]) if old.name in reports else old for old in builder.status.members or ()]
    builder.update(members=updated or None)


def _updated(member: MemberStatus, report: Report) -> MemberStatus:
    sharing, error = report.cuda_process_sharing, report.error
    changes = {
        "phase": _PHASE_OF_STATE.get(report.state, Phase.PENDING),
        "reason": error and error.reason,
        "message": error and error.message,
        "progress": StoredProgress.of(report.progress) if report.progress else member.progress,
        "evaluation": report.evaluation and StoredEvaluation(**dict(report.evaluation)),
        "learner_pid": sharing.learner_pid if sharing and sharing.validated else None,
        "collector_pid": sharing.collector_pid if sharing and sharing.validated else None,
    }
    return member.model_copy(update=changes | storage.newer_checkpoint(member.last_checkpoint, report))


def mps_validated(report: Report, member_names: list[str]) -> NewCondition:
    if not member_names:
        return _validated(report)
    members = unfold(report)
    return _first_doubt(members, member_names, _validated) or _on_one_server(report, members)


def replay_intact(report: Report, member_names: list[str]) -> NewCondition:
    if not member_names:
        return _intact(report)
    doubt = _first_doubt(unfold(report), member_names, _intact)
    return doubt or NewCondition("True", Reason.INTACT, "each member released every chunk that it published")


def _first_doubt(
    members: list[MemberReport], names: list[str], condition_of: Callable[[Report], NewCondition]
) -> NewCondition | None:
    if [member.name for member in members] != names:
        return _NO_EVIDENCE
    conditions = {member.name: condition_of(member.report) for member in members}
    for name, condition in conditions.items():
        if condition.status == "False":
            return condition._replace(message=f"member {name}: {condition.message}")
    unknown = [name for name, condition in conditions.items() if condition.status == "Unknown"]
    return _NO_EVIDENCE._replace(message=f"there is none yet for {', '.join(unknown)}") if unknown else None


def _on_one_server(pack: Report, members: list[MemberReport]) -> NewCondition:
    """A member that an earlier pod finished was proven on that pod's server, as were all the others then."""
    earlier = [member.name for member in members if member.is_from_earlier]
    proofs = [
        proof for member in members if not member.is_from_earlier and (proof := member.report.cuda_process_sharing)
    ]
    common = pack.cuda_process_sharing or ProcessSharing()
    clients = {pid for proof in proofs for pid in (proof.learner_pid, proof.collector_pid)}
    if len(clients) < 2 * len(proofs) or any(proof.server_pid != common.server_pid for proof in proofs):
        message = "the members' processes are not distinct clients of one server"
        return NewCondition("False", Reason.INCONSISTENT_EVIDENCE, message)
    sentences = [
        proofs and f"server PID {common.server_pid} serves {len(clients)} processes on GPU {common.learner_gpu_uuid}",
        earlier and f"proven and finished in an earlier pod: {', '.join(earlier)}",
    ]
    return NewCondition("True", Reason.VALIDATED, "; ".join(part for part in sentences if isinstance(part, str)))


def _validated(report: Report) -> NewCondition:
    sharing, error = report.cuda_process_sharing, report.error
    if sharing and sharing.validated:
        if not _is_consistent(sharing):
            message = "the report claims validation, but its own measurements do not bear that out"
            return NewCondition("False", Reason.INCONSISTENT_EVIDENCE, message)
        if error and error.reason == Reason.MPS_LOST:
            return NewCondition("False", error.reason, error.message)
        return NewCondition("True", Reason.VALIDATED, sharing.remarks())
    if sharing and error and "failed" in sharing.checks.values():
        return NewCondition("False", error.reason, error.message)
    return _NO_EVIDENCE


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


def _intact(report: Report) -> NewCondition:
    replay, shutdown = report.replay_ingress, report.shutdown
    if not (replay and shutdown):
        return _NO_EVIDENCE
    counts = f"{replay.published_sequence} chunks were published and {replay.release_sequence} released"
    for broken, reason, message in (
        (replay.dropped_batches, Reason.BATCHES_DROPPED, f"a fault dropped {replay.dropped_batches} chunks"),
        (replay.early_returns, Reason.EARLY_RETURNS, f"a fault abandoned {replay.early_returns} writes"),
        (replay.published_sequence != replay.release_sequence, Reason.SEQUENCE_MISMATCH, counts),
        (replay.occupancy, Reason.INGRESS_NOT_DRAINED, f"{replay.occupancy} chunks were left in the ingress"),
        (shutdown.cleanup_errors, Reason.CLEANUP_FAILED, "; ".join(shutdown.cleanup_errors)),
    ):
        if broken:
            return NewCondition("False", reason, message)
    return NewCondition("True", Reason.INTACT, counts)
