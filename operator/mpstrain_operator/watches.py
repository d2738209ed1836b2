"""Feeds the cache and the queue: from kopf's watches, and from a real LIST that makes up for lost events."""

import asyncio
import logging
import time
from typing import Any

import kopf

from mpstrain.contract.resource.spec import RUN_LABEL
from mpstrain_operator.api import Api
from mpstrain_operator.cache import Cache, key_of, version_of
from mpstrain_operator.objects import JOBS, PODS, RUNS, Kind
from mpstrain_operator.queue import WorkQueue
from mpstrain_operator.settings import Settings

log = logging.getLogger(__name__)

_SELECTORS = {RUNS: "", JOBS: RUN_LABEL, PODS: RUN_LABEL}
# A watch gets this many lists' time to deliver what the first of them showed.
_LISTS_OF_GRACE = 2


class WatchStalled(Exception):
    pass


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """kopf would copy each event's whole object, for update handlers that we do not have."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


class Watches:
    def __init__(self, api: Api, cache: Cache, queue: WorkQueue, settings: Settings) -> None:
        self._api, self._cache, self._queue, self._settings = api, cache, queue, settings
        self._listed_at: float | None = None
        # Each for one kind in one namespace, or in all.
        self._delivered: dict[tuple[Kind, str | None], int] = {}
        self._owed: dict[tuple[Kind, str | None], tuple[int, int]] = {}

    @property
    def healthy(self) -> bool:
        if self._listed_at is None or time.monotonic() - self._listed_at > 3 * self._settings.relist_seconds:
            return False
        # A watch may trail the latest list, but not the one before, and must have spoken at all.
        return all(
            self._delivered.get(watch, 0) >= version or (watch in self._delivered and not lists)
            for watch, (version, lists) in self._owed.items()
        )

    async def watch(self, stop: asyncio.Event) -> None:
        """kopf gives us watches and their login, and nothing more: it keeps no state and writes nothing."""
        registry, options = kopf.OperatorRegistry(), kopf.OperatorSettings()
        options.peering.standalone = options.scanning.disabled = True
        options.posting.enabled = False
        options.watching.server_timeout, options.watching.client_timeout = 270, 300
        options.watching.connect_timeout, options.networking.request_timeout = 10, 30
        options.persistence.diffbase_storage = _NoDiffs()
        options.queueing.idle_timeout = 0.5
        kopf.on.login(registry=registry)(self._login)
        for kind, selector in _SELECTORS.items():
            group, _, version = kind.api_version.rpartition("/")
            kopf.on.event(group, version, kind.plural, param=kind, registry=registry)(self._on_event)
            if selector:
                options.watching.label_selectors[group, version, kind.plural] = selector
        namespaces = self._settings.namespaces
        await kopf.operator(
            registry=registry,
            settings=options,
            clusterwide=not namespaces,
            namespaces=namespaces,
            stop_flag=stop,
        )

    async def keep_listing(self) -> None:
        """Raises WatchStalled."""
        while True:
            await asyncio.sleep(self._settings.relist_seconds)
            await self.relist()

    async def relist(self) -> bool:
        newest: dict[tuple[Kind, str | None], int] = {}
        try:
            for kind, selector in _SELECTORS.items():
                # Only what was known before the list began can be judged by its absence from it.
                missing = self._cache.versions(kind)
                for namespace in (*self._settings.namespaces,) or (None,):
                    async for item in self._api.list(kind, namespace, labelSelector=selector):
                        missing.pop((key_of(kind, item), item["metadata"]["uid"]), None)
                        newest[kind, namespace] = max(newest.get((kind, namespace), 0), version_of(item))
                        if self._cache.put(kind, item):
                            self._queue.add(key_of(kind, item))
                for key, uid in missing:
                    self._cache.vanished(kind, key, uid)
                    self._queue.add(key)
        except Exception as error:
            log.warning("cannot list %s: %r", kind.plural, error)
            self._owed.clear()
            return False
        self._listed_at = time.monotonic()
        self._audit(newest)
        return True

    def _audit(self, newest: dict[tuple[Kind, str | None], int]) -> None:
        owed = {}
        for watch, version in newest.items():
            delivered = self._delivered.get(watch, 0)
            earlier, lists = self._owed.get(watch, (0, 0))
            owed[watch] = (earlier, lists + 1) if delivered < earlier <= version else (version, 0)
            if owed[watch][1] >= _LISTS_OF_GRACE:
                raise WatchStalled(f"the watch on {watch[0].plural} has not delivered version {earlier}")
        self._owed = owed

    async def _login(self, **_: Any) -> kopf.ConnectionInfo:
        """As our other requests do. kopf's own login for a pod needs the cluster's DNS."""
        configuration = self._api.configuration
        token = await configuration.get_api_key_with_prefix("BearerToken")
        return kopf.ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            token=token and token.split()[-1],
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
        )

    async def _on_event(self, **given: Any) -> None:
        event, kind = given["event"], given["param"]
        item = event["object"]
        key = key_of(kind, item)
        watch = kind, key[0] if self._settings.namespaces else None
        self._delivered[watch] = max(self._delivered.get(watch, 0), version_of(item))
        if self._cache.put(kind, item, gone=event["type"] == "DELETED"):
            self._queue.add(key)
