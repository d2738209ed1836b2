"""Talks to the API server in plain JSON.

The Kubernetes client supplies the login and the connection. Its typed models are not used, because they would cost more
time and memory than all the rest of the operator.
"""

import json
from collections.abc import AsyncIterator
from typing import Any
from urllib.request import getproxies

from kubernetes.aio import client, config

from mpstrain.config.keys import invalid
from mpstrain_operator.controller import metrics
from mpstrain_operator.objects import Kind, Object

_TIMEOUT_S = 30
_PAGE_SIZE = 500


class ApiError(Exception):
    """Holds an error from the API server: its HTTP code, its reason for programs and its message for people."""

    def __init__(self, code: int, reason: str, message: str, *, names_fields: bool = False) -> None:
        super().__init__(f"{code}: {message}")
        self.code, self.reason, self.message, self.names_fields = code, reason, message, names_fields


class Api:
    """Sends requests to the API server, and raises ApiError when one is refused."""

    def __init__(self, connection: Any) -> None:
        self._client = connection
        self.configuration = connection.configuration

    @classmethod
    async def connect(cls, kubeconfig: str | None = None) -> "Api":
        """Logs in with this kubeconfig, or else as the pod that we are in. It never assumes the user's own context."""
        configuration = client.Configuration()
        # aiohttp would look for a proxy on another thread, for every request.
        configuration.client_session_kwargs = {"trust_env": "https" in getproxies()}
        try:
            if kubeconfig:
                await config.load_kube_config(kubeconfig, client_configuration=configuration)
            else:
                config.load_incluster_config(configuration)
        except config.ConfigException as error:
            raise invalid(f"cannot reach a cluster: {error} Outside a pod, set KUBECONFIG.") from None
        return cls(client.ApiClient(configuration))

    async def close(self) -> None:
        await self._client.close()

    async def get(self, path: str) -> Object | None:
        """Returns the object, or None if it does not exist."""
        try:
            return await self._request("GET", path)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def list(self, kind: Kind, namespace: str | None, **query: str) -> AsyncIterator[Object]:
        """Yields the objects that match the query, in one namespace or in all, a page at a time."""
        while True:
            page = await self._request("GET", kind.path(namespace), query=query | {"limit": str(_PAGE_SIZE)})
            for item in page["items"]:
                yield item
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def create(self, path: str, manifest: Object, *, dry_run: bool = False) -> Object:
        # Otherwise a typo in the one part that our schema leaves open, the affinity, is dropped in silence.
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return await self._request("POST", path, manifest, query=query)

    async def patch(self, path: str, changes: Object) -> Object:
        return await self._request("PATCH", path, changes, "application/merge-patch+json")

    async def delete(self, path: str, uid: str) -> None:
        """Deletes the object with this UID, and never a later one of the same name. It may be gone already."""
        try:
            await self._request("DELETE", path, {"propagationPolicy": "Background", "preconditions": {"uid": uid}})
        except ApiError as error:
            if error.code not in (404, 409):
                raise

    async def _request(
        self,
        method: str,
        path: str,
        body: Object | None = None,
        content_type: str = "application/json",
        query: dict[str, str] | None = None,
    ) -> Object:
        metrics.REQUESTS.labels(method).inc()
        _, url, headers, _, _ = await self._client.param_serialize(
            method,
            path,
            query_params=query,
            header_params={"Accept": "application/json", "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(method, url, headers, body, _request_timeout=_TIMEOUT_S)
        data = await response.read()
        if response.status >= 400:
            raise _error_from(response.status, data)
        answer: Object = json.loads(data)
        return answer


def _error_from(code: int, body: bytes) -> ApiError:
    """Reads the API server's Status object. A proxy in between may have answered with plain text instead."""
    try:
        status = json.loads(body)
        names_fields = any("field" in cause for cause in status.get("details", {}).get("causes", ()))
        return ApiError(code, status.get("reason", ""), status["message"], names_fields=names_fields)
    except (ValueError, KeyError, AttributeError):
        return ApiError(code, "", body[:200].decode(errors="replace"))
