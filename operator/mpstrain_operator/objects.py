"""The kinds of object that the operator handles, and the few marks that it puts on them."""

from datetime import datetime
from typing import Any, NamedTuple

from mpstrain.contract.resource import spec as resource

Object = dict[str, Any]
# A run's namespace and name, which are its Job's too.
Key = tuple[str, str]

MANAGED = {"app.kubernetes.io/managed-by": "mpstrain"}
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# On a Job: what it was built for, since the operator's settings may change before that is in the status.
RECORD_ANNOTATION = f"{resource.GROUP}/built-for"
REPORT_PORT = 8780


class Kind(NamedTuple):
    api_version: str
    plural: str

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        root = "/apis/" if "/" in self.api_version else "/api/"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}{self.api_version}{scope}/{self.plural}{f'/{name}' if name else ''}"


RUNS = Kind(resource.API_VERSION, resource.PLURAL)
JOBS = Kind("batch/v1", "jobs")
PODS = Kind("v1", "pods")
EVENTS = Kind("v1", "events")
DEVICE_CLASSES = Kind("resource.k8s.io/v1", "deviceclasses")
RUNTIME_CLASSES = Kind("node.k8s.io/v1", "runtimeclasses")


def kind_of(manifest: Object) -> Kind:
    return Kind(manifest["apiVersion"], f"{manifest['kind'].lower()}s")


def owned_by(child: Object, uid: str) -> bool:
    return any(owner["uid"] == uid for owner in child["metadata"].get("ownerReferences", ()))


def true_condition(item: Object, kind: str) -> Object | None:
    conditions = item.get("status", {}).get("conditions", ())
    return next((found for found in conditions if found["type"] == kind and found["status"] == "True"), None)


def moment(text: str) -> datetime:
    return datetime.fromisoformat(text)
