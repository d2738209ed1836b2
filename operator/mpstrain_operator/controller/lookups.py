"""Reads the objects that are not watched: what a run's manifests depend on, and what may explain why it waits.

A driver may be installed after the operator, so the cluster is asked whenever something is made. The answers are
remembered briefly, so that a burst of runs shares them.
"""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import datetime
from typing import Generic, TypeVar

from mpstrain.api.spec import Spec
from mpstrain.api.status import Phase
from mpstrain_operator.controller.api import Api, ApiError
from mpstrain_operator.manifests.placement import HOSTNAME_LABEL, GpuAccess, Node
from mpstrain_operator.objects import (
    CLAIMS,
    DRA_VERSIONS,
    EVENTS,
    JOBS,
    KUEUE_VERSIONS,
    LIMIT_RANGES,
    NODES,
    RUNTIME_CLASSES,
    Kind,
    Object,
    created_at,
    uid_of,
)
from mpstrain_operator.plan.model import Observed, Plan
from mpstrain_operator.settings import Gpu

_DRA_DRIVER = "gpu.nvidia.com"
# A refusal names the first of these fields where the feature is off, and the second where it does not exist.
_ENV_FILE_FIELD = re.compile(r"\.valueFrom(:|\.fileKeyRef)")
_MANY_NODES = {"ReadWriteMany", "ReadOnlyMany"}

Answer = TypeVar("Answer")

# Most waits end by themselves sooner than this, so warnings are read only after it, and then ever more rarely.
_READ_WARNINGS_AFTER_S = 3.0
_MAX_WARNINGS_INTERVAL_S = 60.0


class _Remembered(Generic[Answer]):
    """Asks a question at most once in so many seconds, however many workers want its answer."""

    _answer: Answer

    def __init__(self, ask: Callable[[], Awaitable[Answer]], seconds: float) -> None:
        self._ask, self._seconds = ask, seconds
        self._answered_at = -math.inf
        self._lock = asyncio.Lock()

    async def __call__(self) -> Answer:
        async with self._lock:
            if time.monotonic() - self._answered_at > self._seconds:
                self._answer = await self._ask()
                self._answered_at = time.monotonic()
            return self._answer


class ClusterLookups:
    """Sends the reads that come before a creation."""

    def __init__(self, api: Api, settings: Gpu) -> None:
        self._api, self._settings = api, settings
        self.gpu_access = _Remembered(self._find_gpu_access, 0.5)
        self._env_file = _Remembered(self._find_env_file, 5)
        self.nodes = _Remembered(self._list_nodes, 5)

    async def one_node_claim(self, namespace: str, spec: Spec) -> str | None:
        """Returns a claim that the run borrows, and that can be attached to only one node at a time."""
        borrowed = (source.claim_name for source in (spec.init_from, spec.storage) if source)
        for name in filter(None, borrowed):
            claim = await self._api.get(CLAIMS.path(namespace, name))
            if not (claim and _MANY_NODES.intersection(claim["spec"]["accessModes"])):
                return name
        return None

    async def _find_gpu_access(self) -> GpuAccess:
        wanted, runtime = self._settings.allocation, self._settings.runtime_class_name
        if wanted in ("auto", "dra"):
            for version in DRA_VERSIONS:
                if await self._api.get(Kind(version, "deviceclasses").path(name=self._settings.device_class_name)):
                    if wanted == "dra" or not await self._only_the_plugin_has_gpus(version):
                        return GpuAccess("dra", dra_version=version)
                    break
        if wanted == "dra":
            return GpuAccess("dra")
        # NVIDIA's runtime is what shows a GPU to a container that requests none, as the trainer must be shown one.
        found = runtime if runtime and await self._api.get(RUNTIME_CLASSES.path(name=runtime)) else None
        if wanted == "devicePlugin" or (wanted == "auto" and found):
            return GpuAccess("devicePlugin", found, env_file=await self._env_file())
        return GpuAccess("inContainer", found)

    async def _find_env_file(self) -> str | None:
        """Kubernetes 1.34 and 1.35 each have a syntax of their own. With no GPU node yet, the others stand for it."""
        nodes = [node async for node in self._api.list(NODES, None)]
        with_gpus = [node for node in nodes if self._plugin_offers_a_gpu(node)]
        minors = [int(node["status"]["nodeInfo"]["kubeletVersion"].split(".")[1]) for node in with_gpus or nodes]
        return "quoted.env" if min(minors, default=35) >= 35 else "bare.env" if set(minors) == {34} else None

    async def keeps_env_files(self, job: Object) -> bool:
        """Tries the Job as a dry run, because the API server drops the field while the feature is off."""
        try:
            stored = await self._api.create(JOBS.path(job["metadata"]["namespace"]), job, dry_run=True)
        except ApiError as error:
            # Any other refusal is for the real creation to meet.
            return not _ENV_FILE_FIELD.search(error.message)
        variables = stored["spec"]["template"]["spec"]["containers"][0]["env"]
        return any("fileKeyRef" in variable.get("valueFrom", {}) for variable in variables)

    async def _only_the_plugin_has_gpus(self, version: str) -> bool:
        """NVIDIA's DRA chart makes its class even if it publishes no GPU. With none at all, a node may yet be added."""
        if await self._nodes_with_dra_gpus(version):
            return False
        return any([self._plugin_offers_a_gpu(node) async for node in self._api.list(NODES, None)])

    def _plugin_offers_a_gpu(self, node: Object) -> bool:
        return bool(node["status"].get("allocatable", {}).get(self._settings.resource_name, "0") != "0")

    async def _list_nodes(self) -> list[Node]:
        gpu = await self.gpu_access()
        by_dra = await self._nodes_with_dra_gpus(gpu.dra_version) if gpu.allocation == "dra" else None
        nodes = []
        async for node in self._api.list(NODES, None):
            metadata, allocatable = node["metadata"], node["status"].get("allocatable", {})
            has_gpu = self._plugin_offers_a_gpu(node) if by_dra is None else metadata["name"] in by_dra
            if hostname := metadata.get("labels", {}).get(HOSTNAME_LABEL):
                nodes.append(Node(hostname, allocatable, has_gpu))
        return nodes

    async def _nodes_with_dra_gpus(self, version: str) -> set[str | None]:
        slices = self._api.list(Kind(version, "resourceslices"), None, fieldSelector=f"spec.driver={_DRA_DRIVER}")
        return {found["spec"].get("nodeName") async for found in slices if found["spec"].get("devices")}


async def look_up_causes(api: Api, observed: Observed, plan: Plan, now: datetime) -> Observed:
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


def seconds_until_next_lookup(plan: Plan, now: datetime) -> float | None:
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
