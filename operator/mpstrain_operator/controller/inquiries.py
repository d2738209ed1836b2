"""Reads the objects that are not watched, when a plan says that they may explain why a run does not train."""

from dataclasses import replace
from datetime import datetime

from mpstrain.contract.resource.status import Phase
from mpstrain_operator.controller.api import Api, ApiError
from mpstrain_operator.objects import EVENTS, KUEUE_VERSIONS, LIMIT_RANGES, NODES, Kind, Object, created_at, uid_of
from mpstrain_operator.plan.model import Observed, Plan

# Most waits end by themselves sooner than this, so warnings are read only after it, and then ever more rarely.
_READ_WARNINGS_AFTER_S = 3.0
_MAX_WARNINGS_INTERVAL_S = 60.0


async def inquire(api: Api, observed: Observed, plan: Plan, now: datetime) -> Observed:
    """Returns `observed` with all that the plan asks about."""
    if plan.doubted_node:
        nodes = await _list(api, NODES, None, fieldSelector=f"metadata.name={plan.doubted_node}")
        observed = replace(observed, node=nodes[0] if nodes else None)
    subject, namespace = plan.waiting_on, observed.resource["metadata"]["namespace"]
    if subject is None or _age_in_seconds(subject, now) < _READ_WARNINGS_AFTER_S:
        return observed
    if plan.status.phase == Phase.QUEUED:
        return replace(observed, workloads=await _workloads_of(api, namespace, subject))
    warnings = await _list(api, EVENTS, namespace, fieldSelector=f"involvedObject.uid={uid_of(subject)},type=Warning")
    pod_was_refused = any(event["reason"] == "FailedCreate" for event in warnings)
    limit_ranges = await _list(api, LIMIT_RANGES, namespace) if pod_was_refused else ()
    return replace(observed, warnings=warnings, limit_ranges=limit_ranges)


def seconds_until_next(plan: Plan, now: datetime) -> float | None:
    """Events are not watched, so a new warning is found only by asking again."""
    if plan.waiting_on is None:
        return None
    return min(max(_READ_WARNINGS_AFTER_S, _age_in_seconds(plan.waiting_on, now) / 4), _MAX_WARNINGS_INTERVAL_S)


async def _workloads_of(api: Api, namespace: str, job: Object) -> tuple[Object, ...]:
    """Reads Kueue's Workloads for a Job, of which there are none if Kueue is not installed."""
    selector = f"kueue.x-k8s.io/job-uid={uid_of(job)}"
    for version in KUEUE_VERSIONS:
        try:
            return await _list(api, Kind(version, "workloads"), namespace, labelSelector=selector)
        except ApiError as error:
            if error.code != 404:
                raise
    return ()


async def _list(api: Api, kind: Kind, namespace: str | None, **query: str) -> tuple[Object, ...]:
    return tuple([item async for item in api.list(kind, namespace, **query)])


def _age_in_seconds(item: Object, now: datetime) -> float:
    return (now - created_at(item)).total_seconds()
