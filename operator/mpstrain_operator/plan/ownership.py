"""Ties a run to exactly one Job, so that it neither takes over someone else's nor trains a second time."""

import json

from mpstrain.contract.resource.status import JobRef, Output
from mpstrain_operator.objects import BUILT_FOR_ANNOTATION, Object, is_being_deleted, is_owned_by, uid_of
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
    """Applies to a Job that was made for the resource before a backup's status arrived, and does not fit that."""
    job = observed.job
    if job and is_owned_by(job, uid_of(observed.resource)) and not own_job(observed) and not is_being_deleted(job):
        return DeleteJob(job["metadata"]["name"], uid_of(job))
    return None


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
