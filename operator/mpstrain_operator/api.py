"""The API server as plain JSON. The client's typed models would cost more time and memory than all else."""

import json
from collections.abc import AsyncIterator
from typing import Any
from urllib.request import getproxies

from kubernetes.aio import client, config

from mpstrain.contract.config.keys import invalid
from mpstrain_operator import metrics
from mpstrain_operator.objects import Kind, Object

_TIMEOUT_S = 30
_PAGE = 500


class ApiError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"{code}: {message}")
        self.code, self.message = code, message


class Api:
    def __init__(self, connection: Any) -> None:
        self._client = connection
        self.configuration = connection.configuration

    @classmethod
    async def connect(cls, kubeconfig: str | None = None) -> "Api":
        """By that file, or else as the pod that we are in. The user's own context is never assumed."""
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
        try:
            return await self._request("GET", path)
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    async def list(self, kind: Kind, namespace: str | None, **query: str) -> AsyncIterator[Object]:
        while True:
            page = await self._request("GET", kind.path(namespace), query=query | {"limit": str(_PAGE)})
            for item in page["items"]:
                yield item
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def create(self, path: str, manifest: Object) -> Object:
        # Otherwise a typo in the one part that our schema leaves open, the affinity, is dropped in silence.
        return await self._request("POST", path, manifest, query={"fieldValidation": "Strict"})

    async def patch(self, path: str, changes: Object) -> Object:
        return await self._request("PATCH", path, changes, "application/merge-patch+json")

    async def delete(self, path: str, uid: str) -> None:
        """That very object, and not a later one with its name."""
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
            try:
                message = json.loads(data)["message"]
            except (ValueError, KeyError):
                message = data[:200].decode(errors="replace")
            raise ApiError(response.status, message)
        answer: Object = json.loads(data)
        return answer
