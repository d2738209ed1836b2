"""Feeds the cache and the queue, from kopf's watches and from a periodic list of everything.

A watch can lose an event or hang without an error. The list makes up for the first, and reveals the second: it shows
versions that a working watch would have delivered.

kopf supplies watches that reconnect, and nothing more: it is set up to keep no state and to write nothing. Its other
handlers would add finalizers and annotations, and would make a run depend on an event having been seen.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import kopf

from mpstrain.api.spec import RUN_LABEL
from mpstrain_operator.controller import metrics
from mpstrain_operator.controller.api import Api, ApiError
from mpstrain_operator.controller.cache import Cache, key_of
from mpstrain_operator.controller.queue import WorkQueue
from mpstrain_operator.objects import CLAIMS, JOBS, PODS, TRAININGS, Key, Kind, Object, uid_of, version_of
from mpstrain_operator.settings import Settings

log = logging.getLogger(__name__)

# The kinds that the operator follows, each with the label selector that narrows it. A run may use a claim that
# its user made, which has no label of ours.
LABEL_SELECTORS = {TRAININGS: "", JOBS: RUN_LABEL, PODS: RUN_LABEL, CLAIMS: ""}
# A watch has until this many further lists to deliver a version that one list showed.
_LISTS_OF_GRACE = 2


class WatchStalled(Exception):
    """Says that a watch has stopped delivering. The operator exits on it, to be started afresh."""


class _Watch(NamedTuple):
    kind: Kind
    # None stands for every namespace.
    namespace: str | None


class _Expectation(NamedTuple):
    """Holds a version that a list showed, and how many lists have passed without the watch delivering it."""

    version: int
    lists_waited: int


class Informer:
    """Puts every change into the cache, and queues the run that it belongs to."""

    def __init__(self, api: Api, cache: Cache, queue: WorkQueue, settings: Settings) -> None:
        self._api, self._cache, self._queue, self._settings = api, cache, queue, settings
        self._listed_at: float | None = None
        # The namespaces whose objects cannot be seen, and so are not in the cache.
        self.refused: set[str | None] = set()
        self._delivered: dict[_Watch, int] = {}
        self._expected: dict[_Watch, _Expectation] = {}

    @property
    def healthy(self) -> bool:
        """Whether the lists succeed and the watches keep up with them."""
        if self._listed_at is None or time.monotonic() - self._listed_at > 3 * self._settings.relist_seconds:
            return False
        # A watch may trail the latest list but not the one before, and must have delivered something.
        return all(
            self._delivered.get(watch, 0) >= version or (watch in self._delivered and not lists_waited)
            for watch, (version, lists_waited) in self._expected.items()
        )

    def on_event(self, kind: Kind, item: Object, *, deleted: bool) -> None:
        """Takes in one event from a watch."""
        key = key_of(kind, item)
        watch = _Watch(kind, key.namespace if self._settings.namespaces else None)
        self._delivered[watch] = max(self._delivered.get(watch, 0), version_of(item))
        if self._cache.put(kind, item, gone=deleted):
            self._queue_runs(kind, key)

    async def keep_listing(self) -> None:
        """Lists at the configured interval, until it raises WatchStalled."""
        while True:
            await asyncio.sleep(self._settings.relist_seconds)
            await self.relist()

    async def relist(self) -> bool:
        """Lists every kind, and returns whether that worked. Raises WatchStalled."""
        newest: dict[_Watch, int] = {}
        namespaces, refused = (*self._settings.namespaces,) or (None,), set()
        for namespace in namespaces:
            try:
                lists = [await self._list(_Watch(kind, namespace)) for kind in LABEL_SELECTORS]
            except Exception as error:
                log.warning("cannot list in %s: %r", namespace or "every namespace", error)
                refused.add(namespace)
                # A namespace that was deleted, or took our rights away, must not stop the others.
                if isinstance(error, ApiError) and error.code == 403 and len(refused) < len(namespaces):
                    self._forget(namespace)
                    continue
                # While the API server is out of reach, a silent watch is not at fault.
                self._expected.clear()
                return False
            newest |= {watch: version for found in lists for watch, version in found.items()}
        self.refused &= refused
        metrics.REFUSED_NAMESPACES.set(len(refused))
        self._listed_at = time.monotonic()
        self._check_watches(newest)
        return True

    async def _list(self, watch: _Watch) -> dict[_Watch, int]:
        """Brings the cache up to date with what a watch covers, and returns the newest version that it should reach."""
        kind, newest = watch.kind, 0
        # Only an object that was known before the list began is proven gone by its absence from the list.
        unconfirmed = self._known(watch)
        async for item in self._api.list(kind, watch.namespace, labelSelector=LABEL_SELECTORS[kind]):
            key = key_of(kind, item)
            unconfirmed.discard((key, uid_of(item)))
            newest = max(newest, version_of(item))
            if self._cache.put(kind, item):
                self._queue_runs(kind, key)
        self._mark_gone(kind, unconfirmed)
        return {watch: newest} if newest else {}

    def _forget(self, namespace: str | None) -> None:
        """The resources go first, so that nothing is planned from the absence of the rest."""
        self.refused.add(namespace)
        for kind in LABEL_SELECTORS:
            self._mark_gone(kind, self._known(_Watch(kind, namespace)))

    def _known(self, watch: _Watch) -> set[tuple[Key, str]]:
        return {(key, uid) for key, uid in self._cache.existing(watch.kind) if watch.namespace in (None, key.namespace)}

    def _mark_gone(self, kind: Kind, objects: set[tuple[Key, str]]) -> None:
        for key, uid in objects:
            self._cache.mark_gone(kind, key, uid)
            self._queue_runs(kind, key)

    def _queue_runs(self, kind: Kind, key: Key) -> None:
        for run in self._cache.runs_concerned(kind, key):
            self._queue.add(run)

    def _check_watches(self, newest: dict[_Watch, int]) -> None:
        expected = {}
        for watch, version in newest.items():
            earlier = self._expected.get(watch, _Expectation(0, 0))
            if self._delivered.get(watch, 0) < earlier.version <= version:
                expected[watch] = _Expectation(earlier.version, earlier.lists_waited + 1)
            else:
                expected[watch] = _Expectation(version, 0)
            if expected[watch].lists_waited >= _LISTS_OF_GRACE:
                raise WatchStalled(f"the watch on {watch.kind.plural} has not delivered version {earlier.version}")
        self._expected = expected


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """Stops kopf from copying each event's whole object for update handlers, of which there are none."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


class _EndlessBackoff:
    """Keeps kopf trying. It would otherwise end every watch once one namespace had refused it for some minutes."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain((1, 1, 2, 3, 5), itertools.repeat(10))


class Watches:
    """Watches the resources, their Jobs, their pods and the claims, in the given namespaces or else in all."""

    def __init__(self, api: Api, informer: Informer, namespaces: list[str]) -> None:
        self._api, self._informer, self._namespaces = api, informer, namespaces

    async def watch(self, stop: asyncio.Event) -> None:
        """Runs until `stop` is set, a signal comes, or a watch fails for good.

        kopf takes over the signals, and may linger for seconds after its watches have ended. So `stop` is set as soon
        as they have, whatever the cause.
        """

        async def announce_end(**_: Any) -> None:
            stop.set()

        registry, options = kopf.OperatorRegistry(), kopf.OperatorSettings()
        options.peering.standalone = options.scanning.disabled = True
        options.posting.enabled = False
        options.watching.server_timeout, options.watching.client_timeout = 270, 300
        options.watching.connect_timeout, options.networking.request_timeout = 10, 30
        options.networking.error_backoffs = _EndlessBackoff()
        options.persistence.diffbase_storage = _NoDiffs()
        options.queueing.idle_timeout = 0.5
        kopf.on.login(registry=registry)(self._login)
        kopf.on.cleanup(registry=registry)(announce_end)
        for kind, selector in LABEL_SELECTORS.items():
            group, _, version = kind.api_version.rpartition("/")
            kopf.on.event(group, version, kind.plural, param=kind, registry=registry)(self._on_event)
            if selector:
                options.watching.label_selectors[group, version, kind.plural] = selector
        await kopf.operator(
            registry=registry,
            settings=options,
            clusterwide=not self._namespaces,
            namespaces=self._namespaces,
            stop_flag=stop,
        )

    async def _login(self, **_: Any) -> kopf.ConnectionInfo:
        """Gives kopf the credentials of our other requests, because its own login for a pod needs the cluster's DNS."""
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
        """Passes an event on. It must return None, since kopf would write anything else into the object's status."""
        event = given["event"]
        self._informer.on_event(given["param"], event["object"], deleted=event["type"] == "DELETED")
