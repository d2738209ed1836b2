"""Counts the time for which a run's pods hold a GPU, which is from a pod's scheduling until its end.

The status says up to which moment it has counted. So no second is counted twice, whichever operator sees a pod and
however often, and the time of a pod that has been deleted stays counted.
"""

from datetime import datetime, timedelta

from mpstrain.api.status import Usage
from mpstrain_operator.plan.pods import Pod
from mpstrain_operator.plan.status_builder import StatusBuilder

# A running pod's time is stored with each change of its progress, and at least this often.
_COUNT_EVERY = timedelta(seconds=60)


def count_gpu_time(builder: StatusBuilder, pods: list[Pod]) -> None:
    if builder.status.allocation is None:
        return
    usage, held_since = builder.status.usage, None
    for began, pod in sorted(((pod.scheduled_at, pod) for pod in pods if pod.scheduled_at), key=lambda pair: pair[0]):
        usage = usage or Usage()
        counted = max(began, usage.counted_until or began)
        if pod.finished:
            # A pod that was removed by force has no time of its end.
            until = pod.ended_at or builder.now
        else:
            held_since = None if builder.status.final else began
            is_due = builder.status.final or builder.status.progress != builder.stored.progress
            until = builder.now if is_due or builder.now >= counted + _COUNT_EVERY else counted
        seconds = max(0, int((until - counted).total_seconds()))
        usage = Usage(gpu_seconds=usage.gpu_seconds + seconds, counted_until=max(counted, until))
    builder.update(usage=usage and usage.model_copy(update={"held_since": held_since}))


def next_count(builder: StatusBuilder) -> datetime | None:
    usage = builder.status.usage
    return usage.counted_until + _COUNT_EVERY if usage and usage.held_since and usage.counted_until else None
