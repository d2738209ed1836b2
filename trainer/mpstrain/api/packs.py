"""Folds the members' reports into their pack's, and unfolds them again for the operator."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel

from mpstrain.api.report import (
    MOST_WARNINGS,
    Check,
    CheckResult,
    Evaluation,
    Failure,
    MemberRow,
    ProcessSharing,
    Progress,
    ProofCells,
    ReplayIngress,
    Report,
    Shutdown,
    checkpoint_path,
    saved_iteration,
)

_CHECKS: tuple[Check, ...] = get_args(Check)
_RESULTS: dict[str, CheckResult] = {result[0]: result for result in get_args(CheckResult)}
_COUNTERS = [name for name in ReplayIngress.model_fields if name != "pipeline"]
_ACTIVE = ("starting", "running")


class MemberReport(NamedTuple):
    name: str
    report: Report
    is_from_earlier: bool = False


def fold(members: Sequence[MemberReport]) -> dict[str, object]:
    """Returns the fields of the pack's report that follow from its members' reports."""
    common = _common_sharing(members)
    reports = [member.report for member in members]
    replays = [report.replay_ingress for report in reports if report.replay_ingress]
    counters = {name: sum(getattr(replay, name) for replay in replays) for name in _COUNTERS}
    warnings = [f"member {member.name}: {text}" for member in members for text in member.report.warnings or ()]
    return {
        "cuda_process_sharing": common,
        "progress": _total_progress(reports),
        "replay_ingress": ReplayIngress(pipeline=replays[0].pipeline, **counters) if replays else None,
        "warnings": warnings[-MOST_WARNINGS:] or None,
        "members": [_row(member, common) for member in members],
    }


def unfold(pack: Report) -> list[MemberReport]:
    """Returns each member's report, as far as its row has kept it."""
    return [MemberReport(row.name, _report(row, pack), row.is_from_earlier) for row in pack.members or ()]


def _common_sharing(members: Sequence[MemberReport]) -> ProcessSharing | None:
    """Takes the daemon, the server and the GPU from one member, by preference one that this attempt has proven."""
    in_order = sorted(members, key=lambda member: member.is_from_earlier)
    found = [sharing for member in in_order if (sharing := member.report.cuda_process_sharing)]
    if not found:
        return None
    model = next((sharing for sharing in found if sharing.validated), found[0])
    all_validated = len(found) == len(members) and all(sharing.validated for sharing in found)
    own = {"learner_pid", "collector_pid", "checks", "learner_device", "collector_device", "daemon"}
    return ProcessSharing(**model.model_dump(exclude=own) | {"validated": all_validated})


def _total_progress(reports: list[Report]) -> Progress | None:
    """There is no sum while a member has yet to say where it stands, since the sum would seem to go backwards."""
    parts = [report.progress for report in reports if report.progress]
    if not parts or any(report.state in _ACTIVE and not report.progress for report in reports):
        return None
    # Once all have ended, the rate is that of their last moments, as for a run alone.
    live = [report.progress for report in reports if report.progress and report.state in _ACTIVE] or parts
    rates = [part.steps_per_second for part in live if part.steps_per_second is not None]
    returns = [part.mean_return for part in parts if part.mean_return is not None]
    return Progress(
        iteration=sum(part.iteration for part in parts),
        total=sum(part.total for part in parts),
        env_steps=sum(part.env_steps for part in parts),
        steps_per_second=round(sum(rates), 1) if rates else None,
        mean_return=_rounded(statistics.mean(returns)) if returns else None,
        seconds_left=max((part.seconds_left for part in live if part.seconds_left is not None), default=None),
    )


def _row(member: MemberReport, common: ProcessSharing | None) -> MemberRow:
    report, replay = member.report, member.report.replay_ingress
    return MemberRow(
        name=member.name,
        state=report.state,
        is_from_earlier=member.is_from_earlier,
        error=(report.error.reason, report.error.message) if report.error else None,
        proof=_proof_cells(member, common),
        progress=_cells(report.progress),
        evaluation=_cells(report.evaluation),
        replay=_cells(replay)[1:] if replay else None,
        cleanup_errors=len(report.shutdown.cleanup_errors) if report.shutdown else None,
        first_iteration=report.first_iteration,
        checkpoint_iteration=saved_iteration(report.last_checkpoint),
        policy_sha256=report.policy_sha256,
    )


def _proof_cells(member: MemberReport, common: ProcessSharing | None) -> ProofCells | None:
    sharing = member.report.cuda_process_sharing
    if not (sharing and common and sharing.configured):
        return None
    gpu = sharing.learner_gpu_uuid if member.is_from_earlier else common.learner_gpu_uuid
    return ProofCells(
        validated=sharing.validated,
        checks="".join(sharing.checks.get(check, "-")[0] for check in _CHECKS),
        on_the_gpu=sharing.learner_gpu_uuid == sharing.collector_gpu_uuid == gpu is not None,
        server_pid=sharing.server_pid,
        learner_pid=sharing.learner_pid,
        collector_pid=sharing.collector_pid,
    )


def _report(row: MemberRow, pack: Report) -> Report:
    pipeline = pack.replay_ingress.pipeline if pack.replay_ingress else ""
    cleanup_errors = ["its clean-up failed; its run_summary.json says how"] if row.cleanup_errors else []
    return Report(
        kind="report",
        version=1,
        state=row.state,
        error=row.error and Failure(reason=row.error[0], message=row.error[1]),
        cuda_process_sharing=row.proof and _sharing(row.proof, pack.cuda_process_sharing or ProcessSharing()),
        progress=row.progress and Progress(**_fields(Progress, row.progress)),
        evaluation=row.evaluation and Evaluation(**_fields(Evaluation, row.evaluation)),
        replay_ingress=row.replay and ReplayIngress(**_fields(ReplayIngress, (pipeline, *row.replay))),
        shutdown=None if row.cleanup_errors is None else Shutdown.after(row.state, cleanup_errors),
        first_iteration=row.first_iteration,
        last_checkpoint=None if row.checkpoint_iteration is None else checkpoint_path(row.checkpoint_iteration),
        policy_sha256=row.policy_sha256,
    )


def _sharing(proof: ProofCells, common: ProcessSharing) -> ProcessSharing:
    own = {
        "validated": proof.validated,
        "checks": {check: _RESULTS[mark] for check, mark in zip(_CHECKS, proof.checks, strict=True) if mark != "-"},
        "collector_gpu_uuid": common.collector_gpu_uuid if proof.on_the_gpu else None,
        "server_pid": proof.server_pid,
        "learner_pid": proof.learner_pid,
        "collector_pid": proof.collector_pid,
    }
    return common.model_copy(update=own)


def _cells(record: BaseModel | None) -> Any:
    return record and tuple(_rounded(value) if isinstance(value, float) else value for _, value in record)


def _fields(model: type[BaseModel], cells: Sequence[object]) -> dict[str, Any]:
    return dict(zip(model.model_fields, cells, strict=True))


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
