"""The newest known state of runs, Jobs and pods. It may lag, so nothing final rests on it alone."""

import collections
import json
from typing import NamedTuple

from mpstrain.contract.resource.spec import RUN_LABEL
from mpstrain_operator.objects import JOBS, PODS, RUNS, Key, Kind, Object
from mpstrain_operator.plan.model import GONE, Observed

# All that a plan reads of each kind's spec.
_SPEC_FIELDS = {JOBS: ("suspend", "activeDeadlineSeconds"), PODS: ("nodeName", "resourceClaims")}


class _Entry(NamedTuple):
    version: int
    # As JSON, which takes a fifth of the memory.
    text: str
    phase: str | None
    gone: bool


def key_of(kind: Kind, item: Object) -> Key:
    metadata = item["metadata"]
    return metadata["namespace"], metadata.get("labels", {}).get(RUN_LABEL, "") if kind == PODS else metadata["name"]


def version_of(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])


class Cache:
    def __init__(self) -> None:
        # By kind, key and UID.
        self._entries: dict[Kind, dict[Key, dict[str, _Entry]]] = {RUNS: {}, JOBS: {}, PODS: {}}

    def put(self, kind: Kind, item: Object, *, gone: bool = False) -> bool:
        """Returns whether that was news."""
        key, uid, version = key_of(kind, item), item["metadata"]["uid"], version_of(item)
        known = self._entries[kind].get(key, {}).get(uid)
        if known and known.version >= version and (known.gone or not gone):
            return False
        # A deleted pod is kept until its run has read how it ended.
        if gone and not (kind == PODS and key in self._entries[RUNS]):
            self.drop(kind, key, uid)
            return True
        phase = item.get("status", {}).get("phase")
        self._entries[kind].setdefault(key, {})[uid] = _Entry(version, json.dumps(_slim(kind, item)), phase, gone)
        return True

    def versions(self, kind: Kind, key: Key | None = None) -> dict[tuple[Key, str], int]:
        """Of what is not known to be gone."""
        groups = self._entries[kind].items() if key is None else [(key, self._entries[kind].get(key, {}))]
        return {(at, uid): entry.version for at, group in groups for uid, entry in group.items() if not entry.gone}

    def vanished(self, kind: Kind, key: Key, uid: str) -> None:
        if entry := self._entries[kind].get(key, {}).get(uid):
            self.put(kind, json.loads(entry.text), gone=True)

    def drop(self, kind: Kind, key: Key, uid: str) -> None:
        group = self._entries[kind].get(key, {})
        group.pop(uid, None)
        if not group:
            self._entries[kind].pop(key, None)

    def drop_gone_pods(self, key: Key, pods: list[Object] | None = None) -> None:
        """Those among `pods`, whose end is now in the status; or else all."""
        for pod in self._read(PODS, key) if pods is None else pods:
            if GONE in pod:
                self.drop(PODS, key, pod["metadata"]["uid"])

    def observe(self, key: Key) -> Observed | None:
        runs, jobs = self._read(RUNS, key), self._read(JOBS, key)
        return Observed(runs[-1], jobs[-1] if jobs else None, self._read(PODS, key)) if runs else None

    def phases(self) -> collections.Counter[str | None]:
        return collections.Counter(entry.phase for group in self._entries[RUNS].values() for entry in group.values())

    def _read(self, kind: Kind, key: Key) -> list[Object]:
        """The newest last: a name may have been used again."""
        entries = sorted(self._entries[kind].get(key, {}).values(), key=lambda entry: entry.version)
        return [json.loads(entry.text) | ({GONE: True} if entry.gone else {}) for entry in entries]


def _slim(kind: Kind, item: Object) -> Object:
    metadata = {name: value for name, value in item["metadata"].items() if name != "managedFields"}
    if kind == RUNS:
        return item | {"metadata": metadata}
    spec = {name: item["spec"][name] for name in _SPEC_FIELDS[kind] if name in item["spec"]}
    return {"metadata": metadata, "spec": spec, "status": item.get("status", {})}
