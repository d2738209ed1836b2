"""Watches over the claim that holds a run's results, so that a run never loses them in silence."""

from mpstrain.api.errors import Reason
from mpstrain.api.packs import unfold
from mpstrain.api.report import Report, saved_iteration
from mpstrain.api.status import ConditionType, Phase
from mpstrain_operator.objects import is_being_deleted
from mpstrain_operator.plan.backup import is_said_to_have_succeeded
from mpstrain_operator.plan.model import Cause
from mpstrain_operator.plan.status_builder import ActiveRun, PhaseChoice, StatusBuilder


def check_claim(builder: StatusBuilder, run: ActiveRun) -> None:
    """Warns of a claim that is being deleted or is gone. A warning of lost progress stays, since that is for good."""
    output, claim = builder.status.output, run.observed.claim
    if output is None or output.claim_name is None or output.claim_name != _claim_looked_for(run):
        return
    if claim and is_being_deleted(claim):
        cause = _claim_deleted(output.claim_name, run)
    elif claim is None and (builder.status.start_time or builder.status.restore_time):
        otherwise = "fails" if is_said_to_have_succeeded(builder.status) else "starts again from its beginning"
        cause = Cause(
            Reason.CLAIM_LOST,
            f"the claim {output.claim_name}, which held the run's results, does not exist. Restore it from a backup. "
            f"With an empty claim of that name, the run {otherwise}.",
        )
    elif builder.condition(ConditionType.STORAGE_INTACT).reason != Reason.PROGRESS_LOST:
        cause = None
    else:
        return
    builder.set_warning(ConditionType.STORAGE_INTACT, cause)


def waiting_for_claim(builder: StatusBuilder, run: ActiveRun) -> PhaseChoice | None:
    """Applies while no pod can be scheduled because the run's claim is being deleted or is gone."""
    cause = builder.warning(ConditionType.STORAGE_INTACT)
    is_blocked = cause and cause.reason != Reason.PROGRESS_LOST and not (run.pod and run.pod.node)
    return PhaseChoice(Phase.PENDING, cause) if cause and is_blocked else None


def check_for_lost_progress(builder: StatusBuilder, report: Report) -> None:
    """Warns if a trainer began from zero again, or from before the status's checkpoint. Call it before that changes."""
    status = builder.status
    if status.output is None:
        return
    is_first_progress = not (status.evidence and status.evidence.replay)
    reached = {member.name: member.progress for member in status.members or ()} or {"": status.progress}
    for name, own in ({member.name: member.report for member in unfold(report)} or {"": report}).items():
        if not own.progress or (began := own.first_iteration) is None:
            continue
        checkpoint, before = status.checkpoints.get(name, ""), reached.get(name)
        saved = saved_iteration(checkpoint) or 0
        # Soon the trainer has newer checkpoints of its own, and then only its beginning tells.
        if saved and ((own.last_checkpoint or "") < checkpoint or (is_first_progress and began < saved)):
            had = f"had a checkpoint of iteration {saved}"
            why = f"Its claim {status.output.claim_name} was made again or restored from an older backup, or the "
            why += "checkpoint was damaged."
        elif is_first_progress and began == 0 and before and before.iteration:
            had, why = f"had reached iteration {before.iteration}", "Its last pod ended before its first checkpoint."
        else:
            continue
        if not status.output.claim_name:
            why = "Its storage is ephemeral, so its checkpoints go with each pod."
        message = f"{f'member {name}' if name else 'the run'} {had}, but went on from iteration {began}. {why}"
        builder.set_warning(ConditionType.STORAGE_INTACT, Cause(Reason.PROGRESS_LOST, message))


def newer_checkpoint(stored: str | None, report: Report) -> dict[str, str | None]:
    """Returns the status fields to change. An older checkpoint, or none, is believed only of a trainer that trains."""
    if report.progress or (report.last_checkpoint or "") >= (stored or "-"):
        return {"last_checkpoint": report.last_checkpoint, "policy_sha256": report.policy_sha256}
    return {}


def _claim_looked_for(run: ActiveRun) -> str | None:
    """The cache finds a run's claim by its stored status, which in a run's first pass names none."""
    name: str | None = run.resource.get("status", {}).get("output", {}).get("claimName")
    return name


def _claim_deleted(claim: str, run: ActiveRun) -> Cause:
    message = f"the claim {claim} is being deleted, and the run's results go with it once no pod uses it."
    if run.pod and run.pod.trainer_started_at:
        message += f" Rescue them now: kubectl mpstrain fetch {run.resource['metadata']['name']} --replay"
    return Cause(Reason.CLAIM_DELETED, message)
