"""Decides which nodes a run's pod may land on, by adding the operator's own rules to those of the user."""

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.spec import Spec
from mpstrain_operator.objects import Object
from mpstrain_operator.settings import Settings

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# A second daemon cannot serve a GPU that the node's own daemon holds, and a baseline there would be MPS.
_NO_NODE_MPS = [
    {"key": "nvidia.com/mps.capable", "operator": "NotIn", "values": ["true"]},
    {"key": "cloud.google.com/gke-gpu-sharing-strategy", "operator": "NotIn", "values": ["mps"]},
]


def tolerations(spec: Spec, settings: Settings) -> list[Object]:
    """Returns the user's tolerations or else the chart's, and for a GPU run one for the taint of GPU nodes."""
    chosen = settings.run_defaults.tolerations if spec.pod.tolerations is None else spec.pod.tolerations
    gpu_nodes = {"key": settings.gpu.resource_name, "operator": "Exists", "effect": "NoSchedule"}
    return [toleration.manifest() for toleration in chosen] + ([gpu_nodes] if spec.device == "cuda" else [])


def affinity(spec: Spec) -> Object | None:
    """Returns the user's affinity, narrowed for a GPU run to nodes without an MPS of their own. Raises InputError."""
    own = spec.pod.affinity
    if spec.device != "cuda":
        return own
    try:
        node = (own or {}).get("nodeAffinity", {})
        # Terms are alternatives, so each must carry the rule.
        terms = [
            term | {"matchExpressions": term.get("matchExpressions", []) + _NO_NODE_MPS}
            for term in node.get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
        ]
    except (AttributeError, TypeError):
        raise InputError(
            Reason.INVALID_SPEC, "spec.pod.affinity.nodeAffinity is not shaped as on a pod. Correct it."
        ) from None
    return (own or {}) | {"nodeAffinity": node | {_REQUIRED: {"nodeSelectorTerms": terms}}}
