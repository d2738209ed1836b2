"""Carries the few spec fields that can change after creation over to the run's Job."""

import json

from mpstrain_operator.objects import OWN_SUSPENSION_ANNOTATION, uid_of
from mpstrain_operator.plan.actions import PatchJob
from mpstrain_operator.plan.active import ActiveRun
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.suspension import is_held_by_another, queue_of


def patch_job_to_match_spec(draft: Draft, run: ActiveRun) -> PatchJob | None:
    """Applies when the Job differs from the resource. It undoes no suspension but the operator's own."""
    spec = run.resource["spec"]
    wanted = {"activeDeadlineSeconds": spec.get("activeDeadlineSeconds")}
    if not queue_of(run.job) and not is_held_by_another(run.job):
        wanted["suspend"] = spec.get("suspend", False)
    changes = {name: value for name, value in wanted.items() if run.job["spec"].get(name) != value}
    annotations = {OWN_SUSPENSION_ANNOTATION: json.dumps(changes["suspend"])} if "suspend" in changes else {}
    return PatchJob(run.job["metadata"]["name"], uid_of(run.job), changes, annotations) if changes else None
