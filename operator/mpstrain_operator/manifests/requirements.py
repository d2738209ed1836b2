"""Works out a container's requests and limits, where the chart's defaults and a run's own amounts may disagree."""

from mpstrain.contract.resource.pod import Resources
from mpstrain.contract.resource.quantities import parse_quantity
from mpstrain_operator.objects import Object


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
