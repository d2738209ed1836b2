"""Carries the few spec fields that can change after creation over to the run's Job."""

from mpstrain_operator.objects import uid_of
from mpstrain_operator.plan.actions import PatchJob
from mpstrain_operator.plan.active import ActiveRun
from mpstrain_operator.plan.draft import Draft
from mpstrain_operator.plan.suspension import queue_of


def patch_job_to_match_spec(draft: Draft, run: ActiveRun) -> PatchJob | None:
    """Applies when the Job differs from the resource. It leaves `suspend` alone where Kueue owns that field."""
    spec = run.resource["spec"]
    wanted = {"activeDeadlineSeconds": spec.get("activeDeadlineSeconds")}
    if not queue_of(run.job):
        wanted["suspend"] = spec.get("suspend", False)
    changes = {name: value for name, value in wanted.items() if run.job["spec"].get(name) != value}
    return PatchJob(run.job["metadata"]["name"], uid_of(run.job), changes) if changes else None
