"""Keeps the newest known state of the resources, Jobs, pods and claims, so that most passes need no request.

News arrives from watches, lists and the operator's own writes, in any order, so an object is replaced only by a newer
version. The cache may lag behind the cluster, and nothing that cannot be undone rests on it alone.
"""

import collections
import json
from collections.abc import Iterator
from typing import NamedTuple

from mpstrain.api.spec import RUN_LABEL
from mpstrain.api.status import Phase, Status
from mpstrain_operator.objects import CLAIMS, GONE, JOBS, PODS, TRAININGS, Key, Kind, Object, uid_of, version_of
from mpstrain_operator.plan.model import Observed

# The planner reads no other field of these kinds' specs, so no other is kept.
_SPEC_FIELDS = {
    JOBS: ("suspend", "activeDeadlineSeconds"),
    PODS: ("nodeName", "resourceClaims"),
    CLAIMS: ("storageClassName",),
}


class _Entry(NamedTuple):
    version: int
    # JSON text takes a fifth of the memory of the parsed object.
    text: str
    phase: str | None
    gone: bool
    # For a resource, this is the claim that its status names.
    claim: Key | None


def key_of(kind: Kind, item: Object) -> Key:
    """Returns the key of the run that an object belongs to. A claim may serve several runs, and has its own."""
    metadata = item["metadata"]
    name = metadata.get("labels", {}).get(RUN_LABEL, "") if kind == PODS else metadata["name"]
    return Key(metadata["namespace"], name)


class Cache:
    """Holds objects by kind, by run and by UID."""

    def __init__(self) -> None:
        self._entries: dict[Kind, dict[Key, dict[str, _Entry]]] = {TRAININGS: {}, JOBS: {}, PODS: {}, CLAIMS: {}}
        self._users_of_claims: dict[Key, set[Key]] = {}
        # The GPU seconds of each run that there has been news of, by namespace and UID, until the ledger takes them.
        self.unbilled: dict[tuple[str, str], int] = {}

    def put(self, kind: Kind, item: Object, *, gone: bool = False) -> bool:
        """Takes in one version of an object, or its deletion if `gone`, and returns whether that was news."""
        key, uid, version = key_of(kind, item), uid_of(item), version_of(item)
        known = self._entries[kind].get(key, {}).get(uid)
        if known and known.version >= version and (known.gone or not gone):
            return False
        status = item.get("status", {})
        # A status that a backup has brought is of another resource, which was billed for it.
        if kind == TRAININGS and "usage" in status and status.get("resourceUid", uid) == uid:
            self.unbilled[key.namespace, uid] = status["usage"].get("gpuSeconds", 0)
        # A deleted pod is kept until a pass has stored how it ended.
        if gone and not (kind == PODS and key in self._entries[TRAININGS]):
            self._drop(kind, key, uid)
            return True
        name = status.get("output", {}).get("claimName")
        claim = Key(key.namespace, name) if name else None
        if claim:
            self._users_of_claims.setdefault(claim, set()).add(key)
        entry = _Entry(version, json.dumps(_slim(kind, item)), status.get("phase"), gone, claim)
        self._entries[kind].setdefault(key, {})[uid] = entry
        return True

    def runs_concerned(self, kind: Kind, key: Key) -> set[Key]:
        """Returns the runs that need a pass when an object with this key has changed."""
        return set(self._users_of_claims.get(key, ())) if kind == CLAIMS else {key}

    def existing(self, kind: Kind, key: Key | None = None) -> set[tuple[Key, str]]:
        """Returns the key and UID of each object that is not known to be gone, for one run or for all."""
        groups = self._entries[kind].items() if key is None else [(key, self._entries[kind].get(key, {}))]
        return {(owner, uid) for owner, group in groups for uid, entry in group.items() if not entry.gone}

    def mark_gone(self, kind: Kind, key: Key, uid: str) -> None:
        """Takes in a deletion that no event announced, and that a live read has revealed."""
        if entry := self._entries[kind].get(key, {}).get(uid):
            self.put(kind, json.loads(entry.text), gone=True)

    def drop_gone_pods(self, key: Key, pods: list[Object] | None = None) -> None:
        """Forgets the deleted pods among `pods`, whose ends are now in the status, or else all of the run's."""
        for pod in self._read(PODS, key) if pods is None else pods:
            if GONE in pod:
                self._drop(PODS, key, uid_of(pod))

    def observe(self, key: Key, live_report: bytes | None = None) -> Observed | None:
        """Returns a copy of all that is known about a run, or None if its resource does not exist."""
        resources, jobs = self._read(TRAININGS, key), self._read(JOBS, key)
        if not resources:
            return None
        status = Status.model_validate(resources[-1].get("status", {}))
        claims = self._read(CLAIMS, Key(key.namespace, status.output.claim_name or "")) if status.output else []
        job, claim = jobs[-1] if jobs else None, claims[-1] if claims else None
        return Observed(resources[-1], status, job, self._read(PODS, key), live_report, claim)

    def active_statuses(self) -> Iterator[tuple[Key, Status]]:
        """Yields the status of each run that has one and has not ended."""
        for key, group in self._entries[TRAININGS].items():
            entry = max(group.values(), key=lambda entry: entry.version)
            if entry.phase not in (None, Phase.SUCCEEDED, Phase.FAILED):
                yield key, Status.model_validate(json.loads(entry.text)["status"])

    def count_phases(self) -> collections.Counter[str | None]:
        groups = self._entries[TRAININGS].values()
        return collections.Counter(entry.phase for group in groups for entry in group.values())

    def _read(self, kind: Kind, key: Key) -> list[Object]:
        """Returns a run's objects with the newest last. A name that was used again can have several."""
        entries = sorted(self._entries[kind].get(key, {}).values(), key=lambda entry: entry.version)
        return [json.loads(entry.text) | ({GONE: True} if entry.gone else {}) for entry in entries]

    def _drop(self, kind: Kind, key: Key, uid: str) -> None:
        group = self._entries[kind].get(key, {})
        dropped = group.pop(uid, None)
        if dropped and dropped.claim and all(entry.claim != dropped.claim for entry in group.values()):
            self._users_of_claims[dropped.claim].discard(key)
            if not self._users_of_claims[dropped.claim]:
                del self._users_of_claims[dropped.claim]
        if not group:
            self._entries[kind].pop(key, None)


def _slim(kind: Kind, item: Object) -> Object:
    """Returns the object without the large parts that the planner never reads."""
    metadata = {name: value for name, value in item["metadata"].items() if name != "managedFields"}
    if kind == TRAININGS:
        return item | {"metadata": metadata}
    spec = {name: item["spec"][name] for name in _SPEC_FIELDS[kind] if name in item["spec"]}
    if kind == JOBS:
        pod = item["spec"]["template"]["spec"]
        lists = {part: [_amounts(found) for found in pod.get(part, ())] for part in ("initContainers", "containers")}
        spec["template"] = {"spec": lists}
    return {"metadata": metadata, "spec": spec, "status": item.get("status", {})}


def _amounts(container: Object) -> Object:
    return {"name": container["name"], "resources": container.get("resources", {})}
