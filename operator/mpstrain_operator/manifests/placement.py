"""Decides where a run's pod may land and what it asks for there, which differs between DRA and the device plugin.

The first pod to use a new claim decides the zone or the node of its volume. So the plugin's helper pod, which uploads
to it, must land where the run can.
"""

from dataclasses import dataclass
from typing import NamedTuple

from mpstrain.api.errors import InputError, Reason
from mpstrain.api.pod import Resources
from mpstrain.api.schema import parse_quantity
from mpstrain.api.spec import Spec, mounted_label
from mpstrain.api.status import Allocation, HelperPlacement
from mpstrain_operator.manifests.identity import unique_name
from mpstrain_operator.objects import DRA_VERSIONS, Object
from mpstrain_operator.settings import Settings

HOSTNAME_LABEL = "kubernetes.io/hostname"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# A run needs a whole GPU. A second daemon cannot serve one that the node's own holds, and a time-sliced one is shared
# with strangers unnoticed. `nvidia.com/mig.strategy` tells nothing, since nodes with whole GPUs carry it too.
_WHOLE_GPUS: list[Object] = [
    {"key": "nvidia.com/mps.capable", "operator": "NotIn", "values": ["true"]},
    {"key": "nvidia.com/gpu.sharing-strategy", "operator": "NotIn", "values": ["mps", "time-slicing"]},
    {"key": "nvidia.com/gpu.slices.gi", "operator": "DoesNotExist"},
    {"key": "cloud.google.com/gke-gpu-sharing-strategy", "operator": "NotIn", "values": ["mps", "time-sharing"]},
    {"key": "cloud.google.com/gke-gpu-partition-size", "operator": "DoesNotExist"},
]


@dataclass(frozen=True)
class GpuAccess:
    """Says how this cluster hands a GPU to a pod."""

    allocation: Allocation
    runtime_class: str | None = None
    dra_version: str = DRA_VERSIONS[0]
    # For `devicePlugin`, this is the sidecar's env file that the kubelets can read. None: they can read none.
    env_file: str | None = None


class Node(NamedTuple):
    """Says what a node has in all, whether or not it is free now."""

    hostname: str
    allocatable: Object
    has_gpu: bool


def node_selector(spec: Spec, settings: Settings) -> dict[str, str]:
    """Returns the chart's selector, with the run's laid over it key by key."""
    return settings.run_defaults.node_selector | spec.pod.node_selector


def tolerations(spec: Spec, settings: Settings) -> list[Object]:
    """Returns the chart's tolerations and the run's, and for a GPU run one for the taint of GPU nodes."""
    chosen = [*settings.run_defaults.tolerations, *(spec.pod.tolerations or ())]
    gpu_nodes = {"key": settings.gpu.resource_name, "operator": "Exists", "effect": "NoSchedule"}
    return [toleration.manifest() for toleration in chosen] + ([gpu_nodes] if spec.device == "cuda" else [])


def affinity(spec: Spec, settings: Settings, one_node_claim: str | None = None) -> Object | None:
    """Returns the user's affinity, with the operator's own rules where the platform allows them.

    A GPU run keeps off nodes whose GPUs are shared or split. A run that borrows a claim which attaches to one node at a
    time goes to the node where that claim is in use.
    """
    result = spec.pod.affinity
    if settings.platform.affinity_rules and spec.device == "cuda":
        result = only_on_nodes(result, _WHOLE_GPUS)
    if settings.platform.affinity_rules and one_node_claim:
        result = _beside_users_of(result, one_node_claim)
    return result


def check_affinity(spec: Spec) -> None:
    """Raises InputError unless the operator's rules can be added to the user's affinity."""
    try:
        _beside_users_of(only_on_nodes(spec.pod.affinity, _WHOLE_GPUS), "any")
    except (AttributeError, TypeError):
        raise InputError(Reason.INVALID_SPEC, "spec.pod.affinity is not shaped as on a pod. Correct it.") from None


def only_on_nodes(own: Object | None, expressions: list[Object]) -> Object:
    """Returns an affinity that also demands these labels of the node."""
    node = (own or {}).get("nodeAffinity", {})
    # Terms are alternatives, so each must carry the rule.
    terms = [
        term | {"matchExpressions": term.get("matchExpressions", []) + expressions}
        for term in node.get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
    ]
    return (own or {}) | {"nodeAffinity": node | {_REQUIRED: {"nodeSelectorTerms": terms}}}


def _beside_users_of(own: Object | None, claim: str) -> Object | None:
    """Keeps the pod unscheduled, and so without a GPU, while it could only wait for another node to give up the claim.

    The pod matches this term itself, so the scheduler ignores the term when no other pod uses the claim.
    """
    pods = (own or {}).get("podAffinity", {})
    if pods.get(_REQUIRED):
        # The scheduler looks for one pod that matches all terms, so a second term would change the user's own.
        return own
    selector = {"matchExpressions": [{"key": mounted_label(claim), "operator": "Exists"}]}
    term = {"labelSelector": selector, "topologyKey": HOSTNAME_LABEL}
    return (own or {}) | {"podAffinity": pods | {_REQUIRED: [term]}}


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


def requirements(defaults: Resources, own: Resources | None, gpu_limit: dict[str, int]) -> Object:
    """Returns a container's `resources`. A default gives way wherever it would put a request above its limit."""
    own = own or Resources()
    requests, limits = defaults.requests | own.requests, defaults.limits | own.limits
    for name in requests.keys() & limits.keys():
        if parse_quantity(requests[name]) > parse_quantity(limits[name]):
            if name not in own.limits:
                limits[name] = requests[name]
            elif name not in own.requests:
                requests[name] = limits[name]
    return {"requests": requests, "limits": limits | gpu_limit}


def upload_placements(
    resource: Object, spec: Spec, settings: Settings, gpu: GpuAccess, nodes: list[Node]
) -> list[HelperPlacement]:
    """Returns the ways to place the helper, in the order in which to try them.

    The first names the nodes that could hold the run, and needs no free GPU. The last asks for all that the run asks
    for, so it waits as the run would, and makes an autoscaler add the node that the run needs.
    """
    request = gpu_request(resource, spec, settings, gpu)
    resources = requirements(settings.run_defaults.sized_for(spec).resources, spec.pod.resources, request.limit)
    as_the_run = HelperPlacement(
        node_selector=node_selector(spec, settings),
        tolerations=tolerations(spec, settings),
        affinity=affinity(spec, settings),
        resources=resources | request.container_claims,
        resource_claims=request.pod_claims,
    )
    needs = [resources["requests"], *([settings.run_defaults.sidecar_resources.requests] if spec.uses_mps else [])]
    hostnames = [node.hostname for node in nodes if _holds(node, needs) and (node.has_gpu or spec.device != "cuda")]
    if not hostnames or not settings.platform.affinity_rules:
        return [as_the_run]
    named = {"key": HOSTNAME_LABEL, "operator": "In", "values": sorted(hostnames)}
    on_a_known_node = HelperPlacement(
        node_selector=as_the_run.node_selector,
        tolerations=as_the_run.tolerations,
        affinity=only_on_nodes(as_the_run.affinity, [named]),
    )
    return [on_a_known_node, as_the_run]


def _holds(node: Node, requests: list[Object]) -> bool:
    return all(
        sum(parse_quantity(request.get(name, 0)) for request in requests) <= parse_quantity(amount)
        for name, amount in node.allocatable.items()
    )
