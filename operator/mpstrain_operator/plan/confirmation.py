"""Says which plans are too consequential to rest on a cache, which may lag behind the cluster."""

from mpstrain.contract.resource.status import Status
from mpstrain_operator.plan.model import Plan


def needs_live_read(plan: Plan, stored: Status) -> bool:
    """Returns whether the plan takes an action, ends the run, or goes back to an older pod."""
    if plan.status.job is None:
        # Such a status rests on the resource alone, and the status patch is refused if that was out of date.
        return plan.action is not None
    old, new = stored.pod, plan.status.pod
    goes_back = old and new and new.uid != old.uid and new.creation_time <= old.creation_time
    return bool(plan.action or plan.status.final != stored.final or goes_back)
