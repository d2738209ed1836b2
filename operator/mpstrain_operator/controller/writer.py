"""Makes the writes that the planner asks for, each in a way that is harmless to repeat.

Names are fixed and every change names its object's UID, so a second try, or a second operator, creates nothing twice
and touches nothing newer. What it creates or stores goes into the cache, so that the next pass sees its own writes.
"""

import logging
from dataclasses import replace
from typing import assert_never

from mpstrain.api.spec import RECORD_ANNOTATION
from mpstrain.api.status import Status
from mpstrain_operator.controller.api import Api, ApiError
from mpstrain_operator.controller.cache import Cache
from mpstrain_operator.controller.lookups import ClusterLookups
from mpstrain_operator.manifests import workload
from mpstrain_operator.manifests.identity import output_of
from mpstrain_operator.manifests.job import recall_job
from mpstrain_operator.manifests.placement import upload_placements
from mpstrain_operator.objects import CLAIMS, JOBS, PODS, TRAININGS, Key, Object, if_unchanged, kind_of
from mpstrain_operator.plan.model import (
    Action,
    CreateClaim,
    CreateJob,
    CreateRecallJob,
    Creation,
    DeleteJob,
    DeletePod,
    Observed,
    PatchJob,
    Refusal,
)
from mpstrain_operator.settings import Settings

log = logging.getLogger(__name__)

# With these HTTP codes the API server refuses an object, which the run's user must hear of. Others are passing faults.
_REFUSAL_CODES = (400, 403, 404, 413, 422)
_NO_ENV_FILES = Refusal(
    403,
    "gpu.allocation=devicePlugin needs Kubernetes' feature EnvFiles, and GPU nodes that all run 1.34, or all 1.35 or "
    "later. The administrator can set gpu.allocation=inContainer.",
)


class Writer:
    """Sends all of the reconciler's writes."""

    def __init__(self, api: Api, cache: Cache, settings: Settings) -> None:
        self._api, self._cache, self._settings = api, cache, settings
        self._cluster = ClusterLookups(api, settings.gpu)

    async def create(self, key: Key, creation: Creation, observed: Observed) -> Observed:
        """Creates what the run lacks, and returns `observed` with the outcome."""
        gpu = await self._cluster.gpu_access()
        match creation:
            case CreateClaim(resource, spec, restored):
                placements = upload_placements(resource, spec, self._settings, gpu, await self._cluster.nodes())
                manifests = workload.claims(resource, spec, self._settings, gpu, restored)
                return await self._create_all(key, manifests, replace(observed, upload_placements=placements))
            case CreateJob(resource, spec, restored):
                claim = await self._cluster.one_node_claim(key.namespace, spec)
                manifests = workload.workload(resource, spec, self._settings, gpu, claim, restored)
                needs_env_files = spec.uses_mps and gpu.allocation == "devicePlugin"
                if needs_env_files and not (gpu.env_file and await self._cluster.keeps_env_files(manifests[-1])):
                    if self._settings.gpu.allocation != "auto":
                        return replace(observed, refusal=_NO_ENV_FILES)
                    gpu = replace(gpu, allocation="inContainer")
                    manifests = workload.workload(resource, spec, self._settings, gpu, claim, restored)
                return await self._create_all(key, manifests, observed)
            case CreateRecallJob(resource, spec, place):
                output = output_of(resource, spec, self._settings, place)
                return await self._create_all(key, [recall_job(resource, spec, output, self._settings)], observed)
            case _:
                assert_never(creation)

    async def _create_all(self, key: Key, manifests: list[Object], observed: Observed) -> Observed:
        """Creates the objects in order, and returns `observed` with the resulting Job or with the refusal."""
        for manifest in manifests:
            kind = kind_of(manifest)
            try:
                created = await self._api.create(kind.path(key.namespace), manifest)
            except ApiError as error:
                if error.code in _REFUSAL_CODES:
                    message = f"the API server refused the run's {manifest['kind']}: {error.message}"
                    return replace(observed, refusal=Refusal(error.code, message, error.names_fields))
                # The code alone does not tell, since a quota that two writers count at once gives 409 too.
                if error.reason != "AlreadyExists":
                    raise
                if kind == JOBS:
                    # The Job may be someone else's, which no watch would keep current, so it stays out of the cache.
                    if existing := await self._api.get(JOBS.path(*key)):
                        return replace(observed, job=existing)
                    # It has just been deleted. No event will tell of that, so the conflict must bring the next pass.
                    raise
            else:
                if kind in (JOBS, CLAIMS):
                    self._cache.put(kind, created)
                if kind == JOBS:
                    return replace(observed, job=created)
        return observed

    async def store_status(self, key: Key, observed: Observed, status: Status) -> Object:
        """Patches the status, and returns the resource."""
        # Unlike an update, a patch leaves alone any fields that a newer operator has written.
        patch = merge_patch(observed.status.manifest(), status.manifest())
        changes = {"metadata": if_unchanged(observed.resource), "status": patch}
        resource = await self._api.patch(f"{TRAININGS.path(*key)}/status", changes)
        self._cache.put(TRAININGS, resource)
        return resource

    async def store_record(self, key: Key, resource: Object, record: str) -> None:
        """Writes the annotation from which the run can be restored. A run goes on without it if that is refused."""
        changes = {"metadata": if_unchanged(resource) | {"annotations": {RECORD_ANNOTATION: record}}}
        try:
            self._cache.put(TRAININGS, await self._api.patch(TRAININGS.path(*key), changes))
        except ApiError as error:
            if error.code == 404 or error.code not in _REFUSAL_CODES:
                raise
            log.warning("%s/%s: only a backup that keeps the status can restore this run: %s", *key, error.message)

    async def take_action(self, namespace: str, action: Action) -> None:
        """The outcome stays out of the cache, so that its event is news, and brings the pass that reports it."""
        match action:
            case PatchJob(name, uid, spec, annotations):
                changes = {"metadata": {"uid": uid, "annotations": annotations}, "spec": spec}
                await self._api.patch(JOBS.path(namespace, name), changes)
            case DeleteJob(name, uid):
                await self._api.delete(JOBS.path(namespace, name), uid)
            case DeletePod(name, uid):
                await self._api.delete(PODS.path(namespace, name), uid)
            case _:
                assert_never(action)


def merge_patch(old: Object, new: Object) -> Object:
    """Returns a JSON merge patch that holds all of `new`, and null for each field that only `old` has."""
    patch = dict.fromkeys(old) | new
    for name, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(name), dict):
            patch[name] = merge_patch(old[name], value)
    return patch
