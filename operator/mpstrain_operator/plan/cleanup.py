"""Decides when the Job of a run that has ended is deleted.

The Job's own `ttlSecondsAfterFinished` is never set, because it could remove the pod before its evidence was stored.
"""

from datetime import datetime, timedelta

from mpstrain.contract.resource.status import Status
from mpstrain_operator.objects import Object, is_being_deleted, true_condition, uid_of
from mpstrain_operator.plan.actions import DeleteJob
from mpstrain_operator.plan.model import Plan


def plan_after_end(status: Status, resource: Object, job: Object | None, now: datetime) -> Plan:
    """Deletes an unfinished Job at once, and a finished one when the resource's time to live is up."""
    if job is None or is_being_deleted(job):
        return Plan(status)
    delete_job = DeleteJob(job["metadata"]["name"], uid_of(job))
    if not (true_condition(job, "Complete") or true_condition(job, "Failed")):
        # The operator ended the run, and its Job would go on holding the GPU.
        return Plan(status, delete_job)
    ttl = resource["spec"].get("ttlSecondsAfterFinished")
    if ttl is None or status.completion_time is None:
        return Plan(status)
    expiry = status.completion_time + timedelta(seconds=ttl)
    return Plan(status, delete_job) if now >= expiry else Plan(status, wake_at=expiry)
