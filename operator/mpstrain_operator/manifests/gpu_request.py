"""Works out how a pod asks for its one GPU, which differs between DRA and the device plugin."""

from dataclasses import dataclass

from mpstrain.contract.resource.spec import Spec
from mpstrain.contract.resource.status import Allocation
from mpstrain_operator.manifests.cluster import GpuAccess
from mpstrain_operator.manifests.metadata import unique_name
from mpstrain_operator.objects import Object
from mpstrain_operator.settings import Settings


@dataclass(frozen=True)
class GpuRequest:
    # This is None for a run on the CPU.
    allocation: Allocation | None
    # Under DRA, these are the pod's `resourceClaims`, and the part of a container's `resources` that names them.
    pod_claims: list[Object] | None
    container_claims: Object
    # With the device plugin, this joins a container's limits.
    limit: dict[str, int]


def gpu_request(resource: Object, spec: Spec, settings: Settings, gpu: GpuAccess) -> GpuRequest:
    if spec.device != "cuda":
        return GpuRequest(None, None, {}, {})
    if gpu.allocation == "dra":
        pod_claims = [{"name": "gpu", "resourceClaimTemplateName": unique_name(resource)}]
        return GpuRequest("dra", pod_claims, {"claims": [{"name": "gpu"}]}, {})
    return GpuRequest(gpu.allocation, None, {}, {settings.gpu.resource_name: 1})
