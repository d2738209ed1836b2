"""Gives a run exactly one Job, so that it neither takes over someone else's nor trains a second time.

Until that has worked, the status says what the run is waiting for.
"""

import json
from dataclasses import replace
from datetime import datetime, timedelta

from mpstrain.api.errors import InputError, Reason
from mpstrain.api.spec import AWAITING_CODE, KIND, Spec, parse_resource
from mpstrain.api.status import ConditionType, JobRef, Output, Phase
from mpstrain_operator.manifests import placement
from mpstrain_operator.manifests.identity import output_of
from mpstrain_operator.objects import BUILT_FOR_ANNOTATION, Object, created_at, is_being_deleted, is_owned_by, uid_of
from mpstrain_operator.plan import backup, conditions, start_deadline, waiting
from mpstrain_operator.plan.model import (
    Cause,
    CreateClaim,
    CreateJob,
    CreateRecallJob,
    Creation,
    DeleteJob,
    Observed,
    Plan,
)
from mpstrain_operator.plan.status_builder import StatusBuilder
from mpstrain_operator.settings import Settings

# The operator watches neither quotas nor other people's Jobs, so it has to try again by the clock.
_RETRY_AFTER = timedelta(seconds=10)


def with_defaults(observed: Observed, settings: Settings) -> Observed:
    """Returns the run with the chart's time limits where it sets none, and with the status to start from."""
    resource, defaults = observed.resource, settings.run_defaults
    limits = {
        "startDeadlineSeconds": defaults.start_deadline_seconds,
        "ttlSecondsAfterFinished": defaults.ttl_seconds_after_finished,
    }
    spec = {name: seconds for name, seconds in limits.items() if seconds is not None} | resource["spec"]
    status = backup.status_to_start_from(resource, observed.status)
    return replace(
        observed, resource=resource | {"spec": spec}, status=status, gpu_start_seconds=defaults.gpu_start_seconds
    )


def what_to_create(observed: Observed, settings: Settings, now: datetime) -> Creation | None:
    """Returns what the run lacks. A run that has ever had a Job lacks nothing, and neither does an invalid one."""
    observed = with_defaults(observed, settings)
    resource, restored = observed.resource, backup.restored_output(observed.status)
    if observed.job or observed.status.job or observed.status.final or is_being_deleted(resource):
        return None
    try:
        spec = parse_resource(resource).spec
        _check_buildable(spec, observed)
    except InputError:
        return None
    if restored and backup.is_said_to_have_succeeded(observed.status) and not spec.probe_only:
        return CreateRecallJob(resource, spec, restored)
    if not _awaits_code(resource):
        return CreateJob(resource, spec, restored)
    deadline = _deadline(resource, spec)
    return None if deadline and now >= deadline else CreateClaim(resource, spec, restored)


def plan_without_job(builder: StatusBuilder, observed: Observed, settings: Settings) -> Plan:
    """Fails the run if it can never get a Job, and otherwise says what it is waiting for."""
    resource, refusal = observed.resource, observed.refusal
    builder.update(upload_placements=observed.upload_placements)
    try:
        spec = parse_resource(resource).spec
        builder.update(process_sharing="mps" if spec.uses_mps else "none")
        conditions.reset(builder, resource)
        _check_buildable(spec, observed)
    except InputError as error:
        builder.set_phase(Phase.FAILED, Cause(Reason.INVALID_SPEC, error.message))
        return Plan(builder.finish())

    if _awaits_code(resource):
        # The plugin reads from here which claim to upload to.
        builder.update(output=output_of(resource, spec, settings, backup.restored_output(builder.status)))
    if refusal and waiting.is_invalid_object(refusal) and not observed.job:
        builder.set_phase(Phase.FAILED, Cause(Reason.INVALID_SPEC, refusal.message))
        return Plan(builder.finish())

    obstacle, deadline = _obstacle(observed), _deadline(resource, spec)
    if obstacle and deadline and builder.now >= deadline:
        start_deadline.fail(builder, spec.start_deadline_seconds, obstacle)
        return Plan(builder.finish())

    cause = obstacle or Cause(Reason.WAITING_FOR_POD, "the Job is being made")
    builder.set_condition(ConditionType.STARTED, False, *cause)
    builder.set_phase(Phase.PENDING, cause)
    retry_at = builder.now + _RETRY_AFTER if observed.job or refusal else None
    return Plan(builder.finish(), wake_at=min(filter(None, (deadline, retry_at)), default=None))


def _check_buildable(spec: Spec, observed: Observed) -> None:
    """Raises InputError for a spec that cannot become a Job, or whose trainer would refuse it."""
    placement.check_affinity(spec)
    if not spec.probe_only:
        spec.check_training()
    # The status has an output from the moment that the plugin may upload, and after a restore.
    has_files = _awaits_code(observed.resource) or observed.status.output or (spec.storage and spec.storage.claim_name)
    if spec.code and not has_files:
        raise InputError(
            Reason.INVALID_SPEC,
            "spec.code names code on another run's claim, and this run would get an empty one. Ship it again with "
            "`kubectl mpstrain submit --code`.",
        )


def _obstacle(observed: Observed) -> Cause | None:
    """Returns what keeps the Job from being created, if anything does."""
    if observed.job and not is_owned_by(observed.job, uid_of(observed.resource)):
        name = observed.resource["metadata"]["name"]
        return Cause(Reason.NAME_TAKEN, f"another Job is called {name}. Delete it, or rename this run.")
    if observed.refusal:
        return waiting.cause_of_refusal(observed.refusal.message, Reason.JOB_REFUSED)
    if _awaits_code(observed.resource):
        return Cause(Reason.WAITING_FOR_CODE, "`kubectl mpstrain submit` is uploading")
    return None


def _awaits_code(resource: Object) -> bool:
    return AWAITING_CODE in resource["metadata"].get("annotations", {})


def _deadline(resource: Object, spec: Spec) -> datetime | None:
    return None if spec.suspend else start_deadline.deadline_after(created_at(resource), resource)


def own_job(observed: Observed) -> Object | None:
    """Returns the observed Job if the resource owns it and the status is about no other."""
    job, status = observed.job, observed.status
    if job is None or not is_owned_by(job, uid_of(observed.resource)):
        return None
    if status.job:
        return job if status.job.uid == uid_of(job) else None
    restored = backup.restored_output(status)
    writes_elsewhere = restored and restored.path != (_built_for(job)["output"] or {}).get("path")
    return None if status.final or writes_elsewhere else job


def delete_stray_job(observed: Observed) -> DeleteJob | None:
    """Applies to a Job that was made before a backup's status arrived and does not fit that, and to a left-over one."""
    job, resource = observed.job, observed.resource
    if job is None or is_being_deleted(job) or own_job(observed):
        return None
    is_stray = is_owned_by(job, uid_of(resource)) or _was_left_by_a_namesake(job, resource)
    return DeleteJob(job["metadata"]["name"], uid_of(job)) if is_stray else None


def _was_left_by_a_namesake(job: Object, resource: Object) -> bool:
    """Kubernetes' garbage collector misses an owner that is deleted and made again while its watch is broken.

    The Job must be the older of the two, since otherwise it may be our view of the resource that is out of date.
    """
    owners = {(owner.get("kind"), owner.get("name")) for owner in job["metadata"].get("ownerReferences", ())}
    return owners == {(KIND, resource["metadata"]["name"])} and created_at(job) < created_at(resource)


def record_job(builder: StatusBuilder, resource: Object, job: Object) -> None:
    """Writes a new Job's identity into the status, with what that Job was built for."""
    built_for = _built_for(job)
    output = built_for["output"] and Output.model_validate(built_for["output"])
    if output and (restored := backup.restored_output(builder.status)):
        output = restored.model_copy(update={"claim_name": output.claim_name, "access": output.access})
    builder.update(
        job=JobRef(name=job["metadata"]["name"], uid=uid_of(job)),
        process_sharing=built_for["processSharing"],
        upload_placements=None,
        allocation=built_for["allocation"],
        output=output,
    )
    conditions.reset(builder, resource)


def _built_for(job: Object) -> Object:
    built_for: Object = json.loads(job["metadata"]["annotations"][BUILT_FOR_ANNOTATION])
    return built_for
