"""From one resource, settings and sweeps to the checked resources that `submit` creates."""

import copy
import itertools
import json
import math
import re
import secrets
from collections.abc import Mapping, Sequence

from mpstrain.contract.config import keys
from mpstrain.contract.resource import spec as resource
from mpstrain.contract.resource.spec import FIELD_OF_KEY, Spec, parse_resource
from mpstrain_operator.objects import Object

MAX_RUNS = 256
SWEEP_ANNOTATION = f"{resource.GROUP}/sweep-values"
_SPEC_FIELDS = [field.alias for field in Spec.model_fields.values()]
# What a run that was read back from a cluster carries about its former self.
_FORMER = ("kubectl.kubernetes.io/", f"{resource.GROUP}/")


def parse_sweeps(arguments: Sequence[str]) -> list[dict[str, object]]:
    """Each combination. A comma inside brackets belongs to its value."""
    axes = {key: re.split(r",(?![^\[]*\])", str(text)) for key, text in keys.parse_assignments(arguments).items()}
    for key, values in axes.items():
        if "" in values or len(set(values)) < len(values):
            raise keys.invalid(f"--sweep {key} has an empty or repeated value. Write it as {key}=a,b.")
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise keys.invalid(f"the sweep has {count} combinations, over the limit of {MAX_RUNS}. Split it.")
    return [dict(zip(axes, combination, strict=True)) for combination in itertools.product(*axes.values())]


def expand(document: Object, settings: Mapping[str, object], sweeps: list[dict[str, object]]) -> list[Object]:
    """Under fresh names, and with one label for all. Raises InputError before anything is created."""
    if both := settings.keys() & sweeps[0].keys():
        raise keys.invalid(f"{both.pop()} is both set and swept. Keep one.")
    old = document.get("metadata") or {}
    stem = str(old.get("name") or old.get("generateName") or "run")[:52].rstrip("-")
    batch, runs = f"{stem}-{secrets.token_hex(3)}", []
    for index, values in enumerate(sweeps):
        labels, annotations = (
            {key: value for key, value in (old.get(part) or {}).items() if not key.startswith(_FORMER)}
            for part in ("labels", "annotations")
        )
        metadata = {
            "name": f"{batch}-{index}" if values else batch,
            "labels": labels | {resource.SWEEP_LABEL: batch},
            "annotations": annotations | ({SWEEP_ANNOTATION: json.dumps(values)} if values else {}),
        }
        run = {key: value for key, value in document.items() if key != "status"} | {"metadata": metadata}
        run["spec"] = _with(copy.deepcopy(document.get("spec")), {**settings, **values})
        spec = parse_resource(run).spec
        if not spec.probe_only:
            config = spec.checked_request().config()
            config.task_options()
        # As the API server wants it, whichever way it was written.
        runs.append(run | {"spec": spec.manifest() | {"overrides": _stored(keys.flatten(spec.overrides))}})
    return runs


def _stored(overrides: dict[str, object]) -> dict[str, object]:
    """A null does not survive every way of applying a resource; its text does."""
    return {key: "null" if value is None else value for key, value in overrides.items()}


def _with(spec: object, settings: Mapping[str, object]) -> object:
    if not isinstance(spec, dict) or not isinstance(spec.get("overrides") or {}, dict):
        return spec
    spec["overrides"] = keys.flatten(spec.get("overrides") or {})
    for key, text in settings.items():
        path = FIELD_OF_KEY.get(key, key.removeprefix("spec.")).split(".")
        if path[0] not in _SPEC_FIELDS and not key.startswith("spec."):
            spec["overrides"][key] = text
            continue
        if key in ("training.log_dir", "training.init_from"):
            raise keys.invalid(f"{key} is a path of this machine. On a cluster, use spec.{path[0]}.")
        node = spec
        for group in path[:-1]:
            if not isinstance(node.get(group), dict):
                node[group] = {}
            node = node[group]
        value = keys.parse_value(str(text))
        node[path[-1]] = "none" if value is None and path == ["processSharing"] else value
    return spec
