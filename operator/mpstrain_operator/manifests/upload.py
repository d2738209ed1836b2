"""Decides where the plugin's helper pod goes when it uploads to a run's claim.

The first pod to use a new claim decides the zone or the node of its volume. So the helper must land where the run can.
"""

from mpstrain.contract.resource.quantities import parse_quantity
from mpstrain.contract.resource.spec import Spec
from mpstrain.contract.resource.status import HelperPlacement
from mpstrain_operator.manifests import placement
from mpstrain_operator.manifests.cluster import GpuAccess, Node
from mpstrain_operator.manifests.gpu_request import gpu_request
from mpstrain_operator.manifests.requirements import requirements
from mpstrain_operator.objects import Object
from mpstrain_operator.settings import Settings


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
        node_selector=placement.node_selector(spec, settings),
        tolerations=placement.tolerations(spec, settings),
        affinity=placement.affinity(spec, settings),
        resources=resources | request.container_claims,
        resource_claims=request.pod_claims,
    )
    needs = [resources["requests"], *([settings.run_defaults.sidecar_resources.requests] if spec.uses_mps else [])]
    hostnames = [node.hostname for node in nodes if _holds(node, needs) and (node.has_gpu or spec.device != "cuda")]
    if not hostnames or not settings.platform.affinity_rules:
        return [as_the_run]
    named = {"key": placement.HOSTNAME_LABEL, "operator": "In", "values": sorted(hostnames)}
    on_a_known_node = HelperPlacement(
        node_selector=as_the_run.node_selector,
        tolerations=as_the_run.tolerations,
        affinity=placement.only_on_nodes(as_the_run.affinity, [named]),
    )
    return [on_a_known_node, as_the_run]


def _holds(node: Node, requests: list[Object]) -> bool:
    return all(
        sum(parse_quantity(request.get(name, 0)) for request in requests) <= parse_quantity(amount)
        for name, amount in node.allocatable.items()
    )
