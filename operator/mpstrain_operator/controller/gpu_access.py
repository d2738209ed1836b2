"""Finds out how this cluster hands out GPUs.

A driver may be installed after the operator, so the cluster is asked whenever a Job is made. The answer is remembered
briefly, so that a burst of runs shares it.
"""

import math
import time

from mpstrain_operator.controller.api import Api
from mpstrain_operator.manifests.job import GpuAccess
from mpstrain_operator.objects import DEVICE_CLASSES, RUNTIME_CLASSES
from mpstrain_operator.settings import Gpu

_REMEMBER_S = 0.5


class GpuAccessFinder:
    """Resolves `gpu.allocation: auto`, and checks that the configured RuntimeClass exists."""

    def __init__(self, api: Api, settings: Gpu) -> None:
        self._api, self._settings = api, settings
        self._found, self._found_at = GpuAccess("dra"), -math.inf

    async def find(self) -> GpuAccess:
        if time.monotonic() - self._found_at > _REMEMBER_S:
            self._found, self._found_at = await self._ask(), time.monotonic()
        return self._found

    async def _ask(self) -> GpuAccess:
        allocation, runtime = self._settings.allocation, self._settings.runtime_class_name
        if allocation == "auto":
            has_class = await self._api.get(DEVICE_CLASSES.path(name=self._settings.device_class_name))
            allocation = "dra" if has_class else "devicePlugin"
        if allocation != "dra" and runtime and await self._api.get(RUNTIME_CLASSES.path(name=runtime)):
            return GpuAccess(allocation, runtime)
        return GpuAccess(allocation)
