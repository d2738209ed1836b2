"""Builds the labels and the owner reference by which the operator, and others, find what belongs to a run."""

from mpstrain.contract.resource.labels import passed_on
from mpstrain.contract.resource.spec import API_VERSION, KIND, QUEUE_LABEL, RUN_LABEL
from mpstrain_operator.objects import Object, uid_of
from mpstrain_operator.settings import Settings


def own_labels(resource: Object) -> dict[str, str]:
    """Returns the labels that every object of this run carries. The watches select on one of them."""
    return {"app.kubernetes.io/managed-by": "mpstrain", RUN_LABEL: resource["metadata"]["name"]}


def inherited_labels(resource: Object, settings: Settings, *, with_queue: bool) -> dict[str, str]:
    """Returns the resource's labels that are passed on, with the chart's queue if the resource names none."""
    queue = settings.run_defaults.queue_name
    labels = ({QUEUE_LABEL: queue} if queue else {}) | resource["metadata"].get("labels", {})
    return passed_on(labels, with_queue=with_queue)


def owner_reference(resource: Object) -> Object:
    """Returns the reference that makes Kubernetes delete an object with the resource, and wait for it if asked to."""
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": resource["metadata"]["name"], "uid": uid_of(resource)}
    return owner | {"controller": True, "blockOwnerDeletion": True}


def unique_name(resource: Object) -> str:
    """Returns a name that a later resource of the same name will not have."""
    return f"{resource['metadata']['name']}-{uid_of(resource)[:8]}"
