"""Watches over the claim that holds a run's results, so that a run never loses them in silence."""

import re

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import Report
from mpstrain.contract.resource.status import ConditionType, Phase
from mpstrain_operator.objects import is_being_deleted
from mpstrain_operator.plan.active import ActiveRun, PhaseChoice
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Cause


def check_claim(draft: Draft, run: ActiveRun) -> None:
    """Warns of a claim that is being deleted or is gone. A warning of lost progress stays, since that is for good."""
    output, claim = draft.status.output, run.observed.claim
    if output is None or output.claim_name is None or output.claim_name != _claim_looked_for(run):
        return
    if claim and is_being_deleted(claim):
        cause = _claim_deleted(output.claim_name, run)
    elif claim is None and (draft.status.start_time or draft.status.restore_time):
        cause = Cause(
            Reason.CLAIM_LOST,
            f"the claim {output.claim_name}, which held the run's results, does not exist. Restore it from a backup. "
            "With an empty claim of that name, the run starts again from its beginning.",
        )
    elif draft.condition(ConditionType.STORAGE_INTACT).reason != Reason.PROGRESS_LOST:
        cause = None
    else:
        return
    draft.set_warning(ConditionType.STORAGE_INTACT, cause)


def waiting_for_claim(draft: Draft, run: ActiveRun) -> PhaseChoice | None:
    """Applies while no pod can be scheduled because the run's claim is being deleted or is gone."""
    cause = draft.warning(ConditionType.STORAGE_INTACT)
    is_blocked = cause and cause.reason != Reason.PROGRESS_LOST and not (run.pod and run.pod.node)
    return PhaseChoice(Phase.PENDING, cause) if cause and is_blocked else None


def check_first_progress(draft: Draft, report: Report) -> None:
    """Warns if a pod began before the checkpoint that an earlier one wrote. Call it for a pod's first progress only."""
    output = draft.status.output
    if not (output and output.claim_name and output.last_checkpoint and report.progress):
        return
    saved = re.search(r"\d{1,18}$", output.last_checkpoint)
    # A trainer of the first release does not say where it began.
    began = report.progress.iteration if report.first_iteration is None else report.first_iteration
    if saved and began < int(saved[0]):
        message = (
            f"the run had a checkpoint of iteration {int(saved[0])}, but went on from iteration {began}. Its claim "
            f"{output.claim_name} was made again or restored from an older backup, or the checkpoint was damaged."
        )
        draft.set_warning(ConditionType.STORAGE_INTACT, Cause(Reason.PROGRESS_LOST, message))
        draft.update(output=output.model_copy(update={"last_checkpoint": None, "policy_sha256": None}))


def _claim_looked_for(run: ActiveRun) -> str | None:
    """The cache finds a run's claim by its stored status, which in a run's first pass names none."""
    name: str | None = run.resource.get("status", {}).get("output", {}).get("claimName")
    return name


def _claim_deleted(claim: str, run: ActiveRun) -> Cause:
    message = f"the claim {claim} is being deleted, and the run's results go with it once no pod uses it."
    if run.pod and run.pod.trainer_started_at:
        message += f" Rescue them now: kubectl mpstrain fetch {run.resource['metadata']['name']} --replay"
    return Cause(Reason.CLAIM_DELETED, message)
