"""Makes one pass over one run, which brings its status and its Job in line with what the planner decides.

A pass depends on the state of the cluster and never on having seen an event, so it can be repeated, or cut short at
any point, without harm. A run in which nothing has changed costs no request.
"""

from collections.abc import Callable
from datetime import datetime

from mpstrain.api.spec import RUN_LABEL
from mpstrain_operator.controller import lookups, metrics
from mpstrain_operator.controller.api import Api, ApiError
from mpstrain_operator.controller.cache import Cache
from mpstrain_operator.controller.events import EventRecorder
from mpstrain_operator.controller.reports import ReportPuller
from mpstrain_operator.controller.writer import Writer
from mpstrain_operator.objects import JOBS, PODS, TRAININGS, Key, Kind, Object, uid_of
from mpstrain_operator.plan import backup, planner
from mpstrain_operator.plan.creation import what_to_create
from mpstrain_operator.plan.model import Observed, Plan
from mpstrain_operator.plan.planner import needs_live_read
from mpstrain_operator.settings import Settings

_RETRY_CONFLICT_AFTER_S = 0.1
_MIN_REQUEUE_S = 0.05


class _ResourceGone(Exception):
    """Ends a pass whose resource turns out not to exist."""


class Reconciler:
    """Reconciles runs. All workers share one, and the queue gives each run to one worker at a time."""

    def __init__(
        self,
        api: Api,
        cache: Cache,
        reports: ReportPuller,
        events: EventRecorder,
        settings: Settings,
        clock: Callable[[], datetime],
    ) -> None:
        self._api, self._cache, self._reports, self._events = api, cache, reports, events
        self._settings, self._clock = settings, clock
        self._writer = Writer(api, cache, settings)

    async def reconcile(self, key: Key) -> float | None:
        """Makes one pass, and returns the seconds after which the run needs another even if no event comes."""
        try:
            return await self._pass(key, self._clock())
        except _ResourceGone:
            self._reports.follow(key, None)
            self._cache.drop_gone_pods(key)
            return None
        except ApiError as error:
            if error.code not in (404, 409):
                raise
        # Someone else wrote first, or the object has gone. Either way the cache is behind.
        await self._refresh_cache(key, TRAININGS, JOBS)
        return _RETRY_CONFLICT_AFTER_S

    async def _pass(self, key: Key, now: datetime) -> float | None:
        observed = self._observe(key)
        observed = await self._create_what_is_missing(key, observed, now)
        observed, plan = await self._plan_and_confirm(key, observed, now)
        plan = await self._explain_wait(observed, plan, now)
        resource = await self._store_status(key, observed, plan, now)
        if plan.action:
            await self._writer.take_action(key.namespace, plan.action)
        self._reports.follow(key, plan.report_address, plan.status.pod.uid if plan.status.pod else "")
        if record := backup.record_to_store(resource, plan.status):
            await self._writer.store_record(key, resource, record)
        return self._requeue_after(plan, now)

    def _observe(self, key: Key) -> Observed:
        if observed := self._cache.observe(key, self._reports.latest(key)):
            return observed
        raise _ResourceGone

    async def _create_what_is_missing(self, key: Key, observed: Observed, now: datetime) -> Observed:
        """Creates the run's claims and Job if it has never had them, and returns what is known afterwards."""
        creation = what_to_create(observed, self._settings, now)
        if creation is None:
            return observed
        # A cache that lags could otherwise give a second Job to a run whose first has come and gone.
        await self._refresh_cache(key, TRAININGS)
        live = self._observe(key)
        if live != observed:
            creation = what_to_create(live, self._settings, now)
        return await self._writer.create(key, creation, live) if creation else live

    async def _plan_and_confirm(self, key: Key, observed: Observed, now: datetime) -> tuple[Observed, Plan]:
        """Plans from the cache, and plans again from a live read if the first plan cannot be undone."""
        plan = planner.plan(observed, self._settings, now)
        if not needs_live_read(plan, observed.status):
            return observed, plan
        # The Job is read before its pods, so that the pod of a finished Job is seen finished too.
        await self._refresh_cache(key, TRAININGS, JOBS, PODS)
        live = self._observe(key)
        return live, planner.plan(live, self._settings, now)

    async def _explain_wait(self, observed: Observed, plan: Plan, now: datetime) -> Plan:
        """Plans again with the warnings, the Workload or the node that the plan asks about."""
        informed = await lookups.look_up_causes(self._api, observed, plan, now)
        return plan if informed == observed else planner.plan(informed, self._settings, now)

    async def _store_status(self, key: Key, observed: Observed, plan: Plan, now: datetime) -> Object:
        """Writes the status if it has changed, and returns the resource as it is afterwards.

        Only then are its transitions announced and counted, and deleted pods forgotten.
        """
        resource = observed.resource
        if plan.status != observed.status:
            resource = await self._writer.store_status(key, observed, plan.status)
            self._events.record(observed.resource, observed.status, plan.status, now)
            # What a restored run had used or suffered before its backup was counted then.
            before = backup.status_to_start_from(observed.resource, observed.status)
            metrics.count_changes(key.namespace, before, plan.status)
        self._cache.drop_gone_pods(key, observed.pods)
        return resource

    def _requeue_after(self, plan: Plan, now: datetime) -> float | None:
        until_wake = max(_MIN_REQUEUE_S, (plan.wake_at - self._clock()).total_seconds()) if plan.wake_at else None
        return min(filter(None, (until_wake, lookups.seconds_until_next_lookup(plan, now))), default=None)

    async def _refresh_cache(self, key: Key, *kinds: Kind) -> None:
        """Reads the run's objects of these kinds from the API server, in this order."""
        for kind in kinds:
            unconfirmed = self._cache.existing(kind, key)
            if kind == PODS:
                selector = f"{RUN_LABEL}={key.name}"
                items = [pod async for pod in self._api.list(PODS, key.namespace, labelSelector=selector)]
            else:
                items = [item] if (item := await self._api.get(kind.path(*key))) else []
            for item in items:
                self._cache.put(kind, item)
                unconfirmed.discard((key, uid_of(item)))
            for _, uid in unconfirmed:
                self._cache.mark_gone(kind, key, uid)
