"""Names the kinds of Kubernetes object that the operator handles, and reads the fields that they have in common.

Objects stay plain JSON dictionaries throughout, and every layer of the operator uses these few helpers on them.
"""

from datetime import datetime
from typing import Any, NamedTuple

from mpstrain.api.spec import API_VERSION, GROUP, PLURAL

Object = dict[str, Any]

# On a Job, this is "true" if the operator has suspended it, and "false" if it has not.
OWN_SUSPENSION_ANNOTATION = f"{GROUP}/suspended"
# A Job records here what it was built for, because the operator's settings may change before the status says so.
BUILT_FOR_ANNOTATION = f"{GROUP}/built-for"
# The cache adds this top-level field to its last copy of a pod that no longer exists.
GONE = "gone"
REPORT_PORT = 8780


class Key(NamedTuple):
    """Identifies a run. Its resource and its Job both have this namespace and name."""

    namespace: str
    name: str


class Kind(NamedTuple):
    """A kind of object, by the two names that make up its paths on the API server."""

    api_version: str
    plural: str

    def path(self, namespace: str | None = None, name: str | None = None) -> str:
        root = "/apis/" if "/" in self.api_version else "/api/"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}{self.api_version}{scope}/{self.plural}{f'/{name}' if name else ''}"


TRAININGS = Kind(API_VERSION, PLURAL)
JOBS = Kind("batch/v1", "jobs")
PODS = Kind("v1", "pods")
EVENTS = Kind("v1", "events")
CLAIMS = Kind("v1", "persistentvolumeclaims")
CONFIG_MAPS = Kind("v1", "configmaps")
NODES = Kind("v1", "nodes")
LIMIT_RANGES = Kind("v1", "limitranges")
RUNTIME_CLASSES = Kind("node.k8s.io/v1", "runtimeclasses")
# A cluster serves some of these versions, and the first that it serves is used. DRA's betas are those of 1.33 and 1.32.
DRA_VERSIONS = ("resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1beta1")
KUEUE_VERSIONS = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")


def kind_of(manifest: Object) -> Kind:
    return Kind(manifest["apiVersion"], f"{manifest['kind'].lower()}s")


def uid_of(item: Object) -> str:
    uid: str = item["metadata"]["uid"]
    return uid


def version_of(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])


def if_unchanged(item: Object) -> Object:
    """Returns metadata with which the API server refuses a patch, with 409, if the object has changed meanwhile."""
    return {name: item["metadata"][name] for name in ("uid", "resourceVersion")}


def created_at(item: Object) -> datetime:
    return datetime.fromisoformat(item["metadata"]["creationTimestamp"])


def is_being_deleted(item: Object) -> bool:
    return "deletionTimestamp" in item["metadata"]


def is_owned_by(child: Object, owner_uid: str) -> bool:
    return any(owner["uid"] == owner_uid for owner in child["metadata"].get("ownerReferences", ()))


def condition_of(item: Object, condition_type: str) -> Object | None:
    conditions = item.get("status", {}).get("conditions", ())
    return next((found for found in conditions if found["type"] == condition_type), None)


def true_condition(item: Object, condition_type: str) -> Object | None:
    """Returns the object's condition of this type if its status is True."""
    found = condition_of(item, condition_type)
    return found if found and found["status"] == "True" else None
