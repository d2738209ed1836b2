"""Ties a run to exactly one Job, so that it neither takes over someone else's nor trains a second time."""

import json

from mpstrain.contract.resource.spec import KIND
from mpstrain.contract.resource.status import JobRef, Output
from mpstrain_operator.objects import BUILT_FOR_ANNOTATION, Object, created_at, is_being_deleted, is_owned_by, uid_of
from mpstrain_operator.plan import backup, evidence
from mpstrain_operator.plan.actions import DeleteJob
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Observed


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


def record_job(draft: Draft, resource: Object, job: Object) -> None:
    """Writes a new Job's identity into the status, with what that Job was built for."""
    built_for = _built_for(job)
    output = built_for["output"] and Output.model_validate(built_for["output"])
    if output and (restored := backup.restored_output(draft.status)):
        output = restored.model_copy(update={"claim_name": output.claim_name, "access": output.access})
    draft.update(
        job=JobRef(name=job["metadata"]["name"], uid=uid_of(job)),
        process_sharing=built_for["processSharing"],
        upload_placements=None,
        allocation=built_for["allocation"],
        output=output,
    )
    evidence.reset(draft, resource)


def _built_for(job: Object) -> Object:
    built_for: Object = json.loads(job["metadata"]["annotations"][BUILT_FOR_ANNOTATION])
    return built_for
