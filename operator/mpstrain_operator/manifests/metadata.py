"""Builds the labels and the owner reference by which the operator, and others, find what belongs to a run."""

from mpstrain.contract.resource.spec import API_VERSION, KIND, RUN_LABEL
from mpstrain_operator.objects import Object, uid_of


def own_labels(resource: Object) -> dict[str, str]:
    """Returns the labels that every object of this run carries. The watches select on one of them."""
    return {"app.kubernetes.io/managed-by": "mpstrain", RUN_LABEL: resource["metadata"]["name"]}


def owner_reference(resource: Object) -> Object:
    """Returns the reference that makes Kubernetes delete an object together with the resource."""
    name = resource["metadata"]["name"]
    return {"apiVersion": API_VERSION, "kind": KIND, "controller": True, "name": name, "uid": uid_of(resource)}
