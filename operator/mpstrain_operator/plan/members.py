"""Keeps `status.members`, which says of each member what the rest of the status says of a run alone."""

from mpstrain.contract.report.packs import unfold
from mpstrain.contract.report.records import Report
from mpstrain.contract.resource.status import MemberStatus, Phase, StoredEvaluation, StoredProgress
from mpstrain_operator.objects import Object
from mpstrain_operator.plan import storage
from mpstrain_operator.plan.draft import Draft

_PHASE_OF_STATE = {"running": Phase.RUNNING, "completed": Phase.SUCCEEDED, "failed": Phase.FAILED}
_OF_ONE_POD = dict.fromkeys(("reason", "message", "learner_pid", "collector_pid")) | {"phase": Phase.PENDING}


def reset(draft: Draft, resource: Object) -> None:
    """Lists the spec's members for a new pod. Those that have finished stay so, and the others keep their progress."""
    known = {member.name: member for member in draft.status.members or ()}
    listed = [
        known.get(name) or MemberStatus(name=name) for name in (m["name"] for m in resource["spec"].get("members", ()))
    ]
    fresh = [member if member.phase == Phase.SUCCEEDED else member.model_copy(update=_OF_ONE_POD) for member in listed]
    draft.update(members=fresh or None)


def record(draft: Draft, pack: Report) -> None:
    reports = {member.name: member.report for member in unfold(pack)}
    updated = [_updated(old, reports[old.name]) if old.name in reports else old for old in draft.status.members or ()]
    draft.update(members=updated or None)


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
