"""Runs the watches with kopf, and hands each event to the informer.

kopf supplies watches that reconnect, and nothing more: it is set up to keep no state and to write nothing. Its other
handlers would add finalizers and annotations, and would make a run depend on an event having been seen.
"""

import asyncio
from typing import Any

import kopf

from mpstrain_operator.controller.api import Api
from mpstrain_operator.controller.informer import LABEL_SELECTORS, Informer


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """Stops kopf from copying each event's whole object for update handlers, of which there are none."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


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
