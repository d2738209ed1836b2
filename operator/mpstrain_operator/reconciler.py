"""One pass over one run: plan from the cache, confirm what cannot be undone, then write."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

from mpstrain.contract.resource.spec import RUN_LABEL, parse_resource
from mpstrain.contract.resource.status import Status
from mpstrain_operator import manifests
from mpstrain_operator.api import Api, ApiError
from mpstrain_operator.cache import Cache
from mpstrain_operator.events import Recorder
from mpstrain_operator.gpu_access import GpuAccessFinder
from mpstrain_operator.objects import EVENTS, JOBS, PODS, RUNS, Key, Kind, Object, kind_of, moment
from mpstrain_operator.plan.main import plan
from mpstrain_operator.plan.model import Observed, Plan, Refusal, Write
from mpstrain_operator.pulls import Pulls
from mpstrain_operator.settings import Settings

_CREATIONS = (Write.CREATE_CLAIM, Write.CREATE_JOB)
_REFUSALS = (400, 403, 404, 413, 422)
# Most waits end by themselves sooner than this, so events are read only after it, and then ever more rarely.
_EXPLAIN_AFTER_S, _EXPLAIN_AT_LEAST_S = 3.0, 60.0


class Reconciler:
    def __init__(
        self,
        api: Api,
        cache: Cache,
        pulls: Pulls,
        recorder: Recorder,
        settings: Settings,
        clock: Callable[[], datetime],
    ) -> None:
        self._api, self._cache, self._pulls, self._recorder = api, cache, pulls, recorder
        self._settings, self._clock = settings, clock
        self._gpus = GpuAccessFinder(api, settings.gpu)

    async def reconcile(self, key: Key) -> float | None:
        """Returns the seconds after which the run needs another pass even with no event."""
        try:
            return await self._pass(key)
        except _RunGone:
            self._pulls.follow(key, None)
            self._cache.drop_gone_pods(key)
            return None
        except ApiError as error:
            if error.code not in (404, 409):
                raise
        # Someone else wrote first, or the object has gone.
        await self._refresh(key, RUNS, JOBS)
        return 0.1

    async def _pass(self, key: Key) -> float | None:
        now = self._clock()
        seen, stored, decided = self._plan(key, now)
        if decided.write in _CREATIONS:
            # A lagging cache could otherwise give a run that has had its Job a second one.
            await self._refresh(key, RUNS)
            seen, stored, decided = await self._create(key, now)
        before, after = stored.pod, decided.status.pod
        # A cache that lags would lead back to an older pod too.
        goes_back = before and after and after.uid != before.uid and after.creation_time <= before.creation_time
        if decided.status.job and (decided.write or goes_back or decided.status.final != stored.final):
            # The Job before its pods, so that a finished Job's pod is seen finished too.
            await self._refresh(key, RUNS, JOBS, PODS)
            seen, stored, decided = self._plan(key, now)
        again_in = []
        if decided.explain:
            subject = next(o for o in (*seen.pods, seen.job) if o and o["metadata"]["uid"] == decided.explain)
            age = (now - moment(subject["metadata"]["creationTimestamp"])).total_seconds()
            again_in.append(min(max(_EXPLAIN_AFTER_S, age / 4), _EXPLAIN_AT_LEAST_S))
            if age >= _EXPLAIN_AFTER_S:
                query = f"involvedObject.uid={decided.explain},type=Warning"
                warnings = [event async for event in self._api.list(EVENTS, key[0], fieldSelector=query)]
                decided = plan(replace(seen, warnings=tuple(warnings)), stored, self._settings, now)
        if decided.status != stored:
            await self._store(key, seen.run, stored, decided.status)
            self._recorder.record(seen.run, stored, decided.status, now)
        self._cache.drop_gone_pods(key, seen.pods)
        await self._write(key, seen, decided)
        self._pulls.follow(key, decided.pull_from)
        if decided.wake_at:
            again_in.append(max(0.05, (decided.wake_at - self._clock()).total_seconds()))
        return min(again_in, default=None)

    def _plan(self, key: Key, now: datetime, **more: Any) -> tuple[Observed, Status, Plan]:
        if not (seen := self._cache.observe(key)):
            raise _RunGone
        seen = replace(seen, report=self._pulls.latest(key), **more)
        stored = Status.model_validate(seen.run.get("status", {}))
        return seen, stored, plan(seen, stored, self._settings, now)

    async def _refresh(self, key: Key, *kinds: Kind) -> None:
        for kind in kinds:
            missing = self._cache.versions(kind, key)
            if kind == PODS:
                selector = f"{RUN_LABEL}={key[1]}"
                items = [pod async for pod in self._api.list(PODS, key[0], labelSelector=selector)]
            else:
                items = [item] if (item := await self._api.get(kind.path(*key))) else []
            for item in items:
                self._cache.put(kind, item)
                missing.pop((key, item["metadata"]["uid"]), None)
            for _, uid in missing:
                self._cache.vanished(kind, key, uid)

    async def _create(self, key: Key, now: datetime) -> tuple[Observed, Status, Plan]:
        """Every name is fixed, so a second try, or a second operator, makes nothing twice."""
        seen, _, decided = self._plan(key, now)
        wanted = []
        if decided.write == Write.CREATE_CLAIM:
            wanted = manifests.results_claim(seen.run, parse_resource(seen.run).spec, self._settings)
        elif decided.write == Write.CREATE_JOB:
            gpu = await self._gpus.find()
            wanted = manifests.workload(seen.run, parse_resource(seen.run).spec, self._settings, gpu)
        for manifest in wanted:
            kind = kind_of(manifest)
            try:
                made = await self._api.create(kind.path(key[0]), manifest)
            except ApiError as error:
                if error.code in _REFUSALS:
                    message = f"the API server refused the run's {manifest['kind']}: {error.message}"
                    return self._plan(key, now, refusal=Refusal(error.code, message))
                # A quota that is being counted by two writers at once gives 409 too.
                if error.code != 409 or "already exists" not in error.message:
                    raise
                if kind == JOBS:
                    # Someone else's Job has none of our labels, so it stays out of the cache.
                    return self._plan(key, now, job=await self._api.get(JOBS.path(*key)))
            else:
                if kind == JOBS:
                    self._cache.put(JOBS, made)
        return self._plan(key, now)

    async def _store(self, key: Key, run: Object, old: Status, new: Status) -> None:
        # A patch leaves alone the fields of a newer operator, and the version refuses a stale view.
        version = {name: run["metadata"][name] for name in ("uid", "resourceVersion")}
        changes = {"metadata": version, "status": merge_patch(old.manifest(), new.manifest())}
        self._cache.put(RUNS, await self._api.patch(f"{RUNS.path(*key)}/status", changes))

    async def _write(self, key: Key, seen: Observed, decided: Plan) -> None:
        if decided.write == Write.DELETE_POD and (pod := decided.status.pod):
            await self._api.delete(PODS.path(key[0], pod.name), pod.uid)
        elif decided.write == Write.DELETE_JOB and seen.job:
            await self._api.delete(JOBS.path(*key), seen.job["metadata"]["uid"])
        elif decided.write == Write.PATCH_JOB and seen.job:
            changes = {"metadata": {"uid": seen.job["metadata"]["uid"]}, "spec": decided.patch}
            self._cache.put(JOBS, await self._api.patch(JOBS.path(*key), changes))


class _RunGone(Exception):
    pass


def merge_patch(old: Object, new: Object) -> Object:
    """All of `new`, with null for each field that has gone."""
    patch = dict.fromkeys(old) | new
    for name, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(name), dict):
            patch[name] = merge_patch(old[name], value)
    return patch
