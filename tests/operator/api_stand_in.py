"""An in-memory stand-in for the Kubernetes API server. It takes the place of the connection below the real `Api`.

It models what the controller relies on: versions, preconditions, merge patches, selectors, pages and watch events. It
validates no schema and runs no controller. The cluster tests check the same code against a real server.
"""

import collections
import json
import re
from dataclasses import dataclass
from typing import NamedTuple

_PATH = re.compile(r"/(?:api/v1|apis/[^/]+/[^/]+)(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?(?:/status)?")
# Far below any limit that a client asks for, so that every list of some length has several pages.
_PAGE_SIZE = 2


class Request(NamedTuple):
    method: str
    plural: str


class WatchEvent(NamedTuple):
    plural: str
    item: dict
    deleted: bool


@dataclass
class Fault(Exception):
    """An error that the server answers with. With `applied`, the request took effect and only its answer was lost."""

    code: int = 500
    reason: str = "InternalError"
    message: str = "the server is unwell"
    applied: bool = False
    # The API server's own validation names the faulty field.
    field: str | None = None


@dataclass
class _Response:
    status: int
    body: dict

    async def read(self):
        return json.dumps(self.body).encode()


class StandInApiServer:
    """Tests play the user and the other controllers by changing `objects` in place; `commit` publishes that."""

    configuration = None

    def __init__(self, timestamp):
        self._timestamp = timestamp
        self._version = 0
        self._published = {}
        self.objects = collections.defaultdict(list)
        self.created = collections.Counter()
        self.watch_events = []
        self.requests = []
        # Both are keyed by Request, and are used up by the next request that matches.
        self.faults = {}
        self.unserved_versions = set()
        self.just_before = {}

    def commit(self):
        """Gives each changed or removed object a new version and a watch event."""
        removed = dict(self._published)
        for plural, items in self.objects.items():
            for item in items:
                identity = plural, item["metadata"]["uid"]
                if removed.pop(identity, None) != item:
                    self._published[identity] = self._publish(plural, item, deleted=False)
        for identity in removed:
            self._publish(identity[0], _copy(self._published.pop(identity)), deleted=True)

    def _publish(self, plural, item, deleted):
        self._version += 1
        item["metadata"]["resourceVersion"] = str(self._version)
        self.watch_events.append(WatchEvent(plural, _copy(item), deleted))
        return self.watch_events[-1].item

    async def param_serialize(self, method, path, query_params, header_params, auth_settings):
        return method, (path, query_params or {}), header_params, None, None

    async def call_api(self, method, url, headers, body, _request_timeout):
        path, query = url
        namespace, plural, name = _PATH.fullmatch(path).groups()
        request = Request(method, f"{plural}/status" if path.endswith("/status") else plural)
        self.requests.append(request)
        self.just_before.pop(request, lambda: None)()
        self.commit()
        fault = self.faults.pop(request, None)
        try:
            if any(path.startswith(f"/apis/{version}/") for version in self.unserved_versions):
                raise Fault(404, "NotFound", "the server could not find the requested resource")
            if fault is None or fault.applied:
                answer = self._answer(method, namespace, plural, name, query, _copy(body))
                self.commit()
            if fault:
                raise fault
        except Fault as error:
            details = {"causes": [{"field": error.field}] if error.field else []}
            return _Response(error.code, {"reason": error.reason, "message": error.message, "details": details})
        return _Response(200, answer)

    def _answer(self, method, namespace, plural, name, query, body):
        items = [item for item in self.objects[plural] if namespace in (None, item["metadata"].get("namespace"))]
        if method == "POST":
            return body if "dryRun" in query else self._create(namespace, plural, items, body)
        if name is None:
            return _page([item for item in items if _selected(item, query)], int(query.get("continue", 0)))
        item = next((item for item in items if item["metadata"]["name"] == name), None)
        if item is None:
            raise Fault(404, "NotFound", f"no {plural} of that name")
        if method == "PATCH":
            metadata = body.get("metadata", {})
            _check_preconditions(item, {name: metadata[name] for name in metadata.keys() & {"uid", "resourceVersion"}})
            _merge(item, body)
        elif method == "DELETE":
            _check_preconditions(item, body["preconditions"])
            if plural == "pods":
                # A pod stays until its kubelet has stopped it.
                item["metadata"].setdefault("deletionTimestamp", self._timestamp())
            else:
                self.objects[plural].remove(item)
        return item

    def _create(self, namespace, plural, siblings, item):
        metadata = item["metadata"]
        if any(sibling["metadata"]["name"] == metadata.get("name") for sibling in siblings):
            raise Fault(409, "AlreadyExists", "that name is in use")
        self.created[plural] += 1
        uid = f"{plural[:-1]}-{self.created[plural]}"
        item["metadata"] = {"name": uid, "namespace": namespace, "uid": uid} | metadata
        item["metadata"]["creationTimestamp"] = self._timestamp()
        if plural == "jobs":
            item["status"] = {"startTime": self._timestamp()}
        self.objects[plural].append(item)
        return item


def has_label(item, selector):
    name, _, value = selector.partition("=")
    labels = item["metadata"].get("labels", {})
    return not selector or (name in labels and value in ("", labels[name]))


def _selected(item, query):
    for requirement in filter(None, query.get("fieldSelector", "").split(",")):
        path, _, wanted = requirement.partition("=")
        value = item
        for step in path.split("."):
            value = value[step]
        if value != wanted:
            return False
    return has_label(item, query.get("labelSelector", ""))


def _page(items, start):
    end = start + _PAGE_SIZE
    return {"items": items[start:end], "metadata": {"continue": str(end)} if end < len(items) else {}}


def _check_preconditions(item, preconditions):
    if any(item["metadata"][name] != value for name, value in preconditions.items()):
        raise Fault(409, "Conflict", "the object has changed")


def _merge(target, patch):
    for name, value in patch.items():
        if value is None:
            target.pop(name, None)
        elif isinstance(value, dict):
            _merge(target.setdefault(name, {}), value)
        else:
            target[name] = value


def _copy(item):
    return json.loads(json.dumps(item))
