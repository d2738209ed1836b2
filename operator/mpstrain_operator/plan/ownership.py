"""Ties a run to exactly one Job, so that it neither takes over someone else's nor trains a second time."""

import json

from mpstrain.contract.resource.status import JobRef, Output
from mpstrain_operator.objects import BUILT_FOR_ANNOTATION, Object, is_owned_by, uid_of
from mpstrain_operator.plan import evidence
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.model import Observed


def own_job(observed: Observed) -> Object | None:
    """Returns the observed Job if the resource owns it and the status names no other."""
    job, recorded = observed.job, observed.status.job
    if job is None or not is_owned_by(job, uid_of(observed.resource)):
        return None
    return job if recorded is None or recorded.uid == uid_of(job) else None


def record_job(draft: Draft, resource: Object, job: Object) -> None:
    """Writes a new Job's identity into the status, with what that Job was built for."""
    built_for = json.loads(job["metadata"]["annotations"][BUILT_FOR_ANNOTATION])
    draft.update(
        job=JobRef(name=job["metadata"]["name"], uid=uid_of(job)),
        process_sharing=built_for["processSharing"],
        upload_placements=None,
        allocation=built_for["allocation"],
        output=built_for["output"] and Output.model_validate(built_for["output"]),
    )
    evidence.reset(draft, resource)
