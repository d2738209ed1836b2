"""Handles a run that has no Job yet: what to create for it, and what its status says until that has worked."""

from datetime import datetime, timedelta

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.spec import AWAITING_CODE, Spec, parse_resource
from mpstrain.contract.resource.status import ConditionType, Phase
from mpstrain_operator.manifests import placement
from mpstrain_operator.manifests.output import output_of
from mpstrain_operator.objects import Object, created_at, is_being_deleted, is_owned_by, uid_of
from mpstrain_operator.plan import backup, evidence, premises, refusals, start_deadline
from mpstrain_operator.plan.actions import CreateClaim, CreateJob, Creation
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Cause, Observed, Plan
from mpstrain_operator.settings import Settings

# The operator watches neither quotas nor other people's Jobs, so it has to try again by the clock.
_RETRY_AFTER = timedelta(seconds=10)


def what_to_create(observed: Observed, settings: Settings, now: datetime) -> Creation | None:
    """Returns what the run lacks. A run that has ever had a Job lacks nothing, and neither does an invalid one."""
    observed = premises.completed(observed, settings)
    resource, restored = observed.resource, backup.restored_output(observed.status)
    if observed.job or observed.status.job or observed.status.final or is_being_deleted(resource):
        return None
    try:
        spec = parse_resource(resource).spec
        _check_buildable(spec)
    except InputError:
        return None
    if not _awaits_code(resource):
        return CreateJob(resource, spec, restored)
    deadline = _deadline(resource, spec)
    return None if deadline and now >= deadline else CreateClaim(resource, spec, restored)


def plan_without_job(draft: Draft, observed: Observed, settings: Settings) -> Plan:
    """Fails the run if it can never get a Job, and otherwise says what it is waiting for."""
    resource, refusal = observed.resource, observed.refusal
    draft.update(upload_placements=observed.upload_placements)
    try:
        spec = parse_resource(resource).spec
        draft.update(process_sharing="mps" if spec.uses_mps else "none")
        evidence.reset(draft, resource)
        _check_buildable(spec)
    except InputError as error:
        draft.set_phase(Phase.FAILED, Cause(Reason.INVALID_SPEC, error.message))
        return Plan(draft.finish())

    if _awaits_code(resource):
        # The plugin reads from here which claim to upload to.
        draft.update(output=output_of(resource, spec, settings, backup.restored_output(draft.status)))
    if refusal and refusals.is_invalid_object(refusal) and not observed.job:
        draft.set_phase(Phase.FAILED, Cause(Reason.INVALID_SPEC, refusal.message))
        return Plan(draft.finish())

    obstacle, deadline = _obstacle(observed), _deadline(resource, spec)
    if obstacle and deadline and draft.now >= deadline:
        start_deadline.fail(draft, resource, obstacle)
        return Plan(draft.finish())

    cause = obstacle or Cause(Reason.WAITING_FOR_POD, "the Job is being made")
    draft.set_condition(ConditionType.STARTED, False, *cause)
    draft.set_phase(Phase.PENDING, cause)
    retry_at = draft.now + _RETRY_AFTER if observed.job or refusal else None
    return Plan(draft.finish(), wake_at=min(filter(None, (deadline, retry_at)), default=None))


def _check_buildable(spec: Spec) -> None:
    """Raises InputError for a spec that cannot become a Job, or whose trainer would refuse it."""
    placement.check_affinity(spec)
    if not spec.probe_only:
        spec.check_training()


def _obstacle(observed: Observed) -> Cause | None:
    """Returns what keeps the Job from being created, if anything does."""
    if observed.job and not is_owned_by(observed.job, uid_of(observed.resource)):
        name = observed.resource["metadata"]["name"]
        return Cause(Reason.NAME_TAKEN, f"another Job is called {name}. Delete it, or rename this run.")
    if observed.refusal:
        return refusals.cause_of_refusal(observed.refusal.message, Reason.JOB_REFUSED)
    if _awaits_code(observed.resource):
        return Cause(Reason.WAITING_FOR_CODE, "`kubectl mpstrain submit` is uploading")
    return None


def _awaits_code(resource: Object) -> bool:
    return AWAITING_CODE in resource["metadata"].get("annotations", {})


def _deadline(resource: Object, spec: Spec) -> datetime | None:
    return None if spec.suspend else start_deadline.deadline_after(created_at(resource), resource)
