"""Judges a report: whether MPS was in effect, and whether the replay stayed intact.

A pack passes only if the report has every member of the spec, and each of them passes as a run alone would.
"""

from collections.abc import Callable

from mpstrain.contract.report.evidence import ProcessSharing
from mpstrain.contract.report.packs import MemberReport, unfold
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import Report
from mpstrain_operator.plan.draft import DraftCondition

_NO_EVIDENCE = DraftCondition("Unknown", Reason.NO_EVIDENCE, "")


def mps_validated(report: Report, member_names: list[str]) -> DraftCondition:
    if not member_names:
        return _validated(report)
    members = unfold(report)
    return _first_doubt(members, member_names, _validated) or _on_one_server(report, members)


def replay_intact(report: Report, member_names: list[str]) -> DraftCondition:
    if not member_names:
        return _intact(report)
    doubt = _first_doubt(unfold(report), member_names, _intact)
    return doubt or DraftCondition("True", Reason.INTACT, "each member released every chunk that it published")


def _first_doubt(
    members: list[MemberReport], names: list[str], verdict_of: Callable[[Report], DraftCondition]
) -> DraftCondition | None:
    if [member.name for member in members] != names:
        return _NO_EVIDENCE
    verdicts = {member.name: verdict_of(member.report) for member in members}
    for name, verdict in verdicts.items():
        if verdict.status == "False":
            return verdict._replace(message=f"member {name}: {verdict.message}")
    unknown = [name for name, verdict in verdicts.items() if verdict.status == "Unknown"]
    return _NO_EVIDENCE._replace(message=f"there is none yet for {', '.join(unknown)}") if unknown else None


def _on_one_server(pack: Report, members: list[MemberReport]) -> DraftCondition:
    """A member that an earlier pod finished was proven on that pod's server, as were all the others then."""
    earlier = [member.name for member in members if member.is_from_earlier]
    proofs = [
        proof for member in members if not member.is_from_earlier and (proof := member.report.cuda_process_sharing)
    ]
    common = pack.cuda_process_sharing or ProcessSharing()
    clients = {pid for proof in proofs for pid in (proof.learner_pid, proof.collector_pid)}
    if len(clients) < 2 * len(proofs) or any(proof.server_pid != common.server_pid for proof in proofs):
        message = "the members' processes are not distinct clients of one server"
        return DraftCondition("False", Reason.INCONSISTENT_EVIDENCE, message)
    sentences = [
        proofs and f"server PID {common.server_pid} serves {len(clients)} processes on GPU {common.learner_gpu_uuid}",
        earlier and f"proven and finished in an earlier pod: {', '.join(earlier)}",
    ]
    return DraftCondition("True", Reason.VALIDATED, "; ".join(part for part in sentences if isinstance(part, str)))


def _validated(report: Report) -> DraftCondition:
    sharing, error = report.cuda_process_sharing, report.error
    if sharing and sharing.validated:
        if not _is_consistent(sharing):
            message = "the report claims validation, but its own measurements do not bear that out"
            return DraftCondition("False", Reason.INCONSISTENT_EVIDENCE, message)
        if error and error.reason == Reason.MPS_LOST:
            return DraftCondition("False", error.reason, error.message)
        return DraftCondition("True", Reason.VALIDATED, sharing.remarks())
    if sharing and error and "failed" in sharing.checks.values():
        return DraftCondition("False", error.reason, error.message)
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


def _intact(report: Report) -> DraftCondition:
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
            return DraftCondition("False", reason, message)
    return DraftCondition("True", Reason.INTACT, counts)
