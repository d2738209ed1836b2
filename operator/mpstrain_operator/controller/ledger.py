"""Adds up each namespace's GPU time by month in a ConfigMap, so that the bill outlives the runs and the operator.

The ConfigMap also says how much of each run it has counted. So a restart or a second operator bills nothing twice.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Collection
from datetime import datetime

from mpstrain.api.spec import GROUP
from mpstrain_operator.controller.api import Api
from mpstrain_operator.controller.cache import Cache
from mpstrain_operator.objects import CONFIG_MAPS, TRAININGS, Object, if_unchanged
from mpstrain_operator.settings import Settings

log = logging.getLogger(__name__)

_WRITE_EVERY_S = 5
# This key holds the counted seconds by namespace and UID. No key of a month can be spelled like it.
_COUNTED = "counted-runs"
# Another operator may still have news of a run that has just been deleted.
_REMEMBER_S = 600


class Ledger:
    def __init__(
        self, api: Api, cache: Cache, settings: Settings, clock: Callable[[], datetime], refused: Collection[str | None]
    ) -> None:
        """`refused` is kept up to date with the namespaces whose runs cannot be seen."""
        self._api, self._cache, self._clock, self._refused = api, cache, clock, refused
        self._namespace, _, self._name = settings.ledger.partition("/")
        self._counted: dict[str, dict[str, int]] = {}
        self._missing_since: dict[str, datetime] = {}

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_EVERY_S)
            await self.write()

    async def write(self) -> None:
        """Bills what is new. If that fails, it is billed at the next call."""
        news = dict(self._cache.unbilled)
        try:
            if any(seconds > self._counted.get(space, {}).get(uid, 0) for (space, uid), seconds in news.items()):
                await self._add(news)
        except Exception as error:
            log.warning("cannot write the ledger of GPU time yet: %r", error)
            return
        for run, seconds in news.items():
            if self._cache.unbilled.get(run) == seconds:
                del self._cache.unbilled[run]

    async def _add(self, news: dict[tuple[str, str], int]) -> None:
        path = CONFIG_MAPS.path(self._namespace, self._name)
        stored = await self._api.get(path) or await self._create()
        totals = stored.get("data", {})
        counted = json.loads(totals.get(_COUNTED, "{}"))
        for (namespace, uid), seconds in news.items():
            runs, key = counted.setdefault(namespace, {}), f"{self._clock():%Y-%m}.{namespace}"
            if seconds > runs.get(uid, 0):
                totals[key] = str(int(totals.get(key, 0)) + seconds - runs.get(uid, 0))
                runs[uid] = seconds
        counted = self._without_long_gone(counted)
        totals[_COUNTED] = json.dumps(counted, separators=(",", ":"))
        await self._api.patch(path, {"metadata": if_unchanged(stored), "data": totals})
        self._counted = counted

    async def _create(self) -> Object:
        metadata = {"name": self._name, "labels": {f"{GROUP}/ledger": "true"}}
        manifest = {"apiVersion": CONFIG_MAPS.api_version, "kind": "ConfigMap", "metadata": metadata}
        return await self._api.create(CONFIG_MAPS.path(self._namespace), manifest)

    def _without_long_gone(self, counted: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
        """Forgets single runs, and never their share of the totals."""
        now, existing = self._clock(), {uid for _, uid in self._cache.existing(TRAININGS)}
        missing = (
            uid for space, runs in counted.items() if space not in self._refused for uid in runs.keys() - existing
        )
        self._missing_since = {uid: self._missing_since.get(uid, now) for uid in missing}
        gone = {uid for uid, since in self._missing_since.items() if (now - since).total_seconds() > _REMEMBER_S}
        kept = {space: {uid: runs[uid] for uid in runs.keys() - gone} for space, runs in counted.items()}
        return {space: runs for space, runs in kept.items() if runs}
