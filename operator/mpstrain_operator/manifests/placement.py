"""Decides which nodes a run's pod may land on, by adding the operator's own rules to those of the user."""

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.spec import Spec, mounted_label
from mpstrain_operator.objects import Object
from mpstrain_operator.settings import Settings

HOSTNAME_LABEL = "kubernetes.io/hostname"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# A second daemon cannot serve a GPU that the node's own daemon holds, and a baseline there would be MPS.
_NO_NODE_MPS = [
    {"key": "nvidia.com/mps.capable", "operator": "NotIn", "values": ["true"]},
    {"key": "cloud.google.com/gke-gpu-sharing-strategy", "operator": "NotIn", "values": ["mps"]},
]


def node_selector(spec: Spec, settings: Settings) -> dict[str, str]:
    """Returns the user's selector or else the chart's. Merged, the two could ask for a node that cannot exist."""
    return spec.pod.node_selector or settings.run_defaults.node_selector


def tolerations(spec: Spec, settings: Settings) -> list[Object]:
    """Returns the user's tolerations or else the chart's, and for a GPU run one for the taint of GPU nodes."""
    chosen = settings.run_defaults.tolerations if spec.pod.tolerations is None else spec.pod.tolerations
    gpu_nodes = {"key": settings.gpu.resource_name, "operator": "Exists", "effect": "NoSchedule"}
    return [toleration.manifest() for toleration in chosen] + ([gpu_nodes] if spec.device == "cuda" else [])


def affinity(spec: Spec, settings: Settings, one_node_claim: str | None = None) -> Object | None:
    """Returns the user's affinity, with the operator's own rules where the platform allows them.

    A GPU run keeps off nodes with an MPS of their own. A run that borrows a claim which attaches to one node at a time
    goes to the node where that claim is in use.
    """
    result = spec.pod.affinity
    if settings.platform.affinity_rules and spec.device == "cuda":
        result = only_on_nodes(result, _NO_NODE_MPS)
    if settings.platform.affinity_rules and one_node_claim:
        result = _beside_users_of(result, one_node_claim)
    return result


def check_affinity(spec: Spec) -> None:
    """Raises InputError unless the operator's rules can be added to the user's affinity."""
    try:
        _beside_users_of(only_on_nodes(spec.pod.affinity, _NO_NODE_MPS), "any")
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
