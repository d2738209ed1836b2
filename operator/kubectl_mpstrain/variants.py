"""Expands one resource, its settings and its sweeps into the checked resources that `submit` creates."""

import copy
import itertools
import json
import math
import re
import secrets
from collections.abc import Mapping, Sequence

from kubectl_mpstrain.client import Object
from mpstrain.contract.config import keys
from mpstrain.contract.resource.spec import FIELD_OF_KEY, GROUP, SWEEP_LABEL, Spec, parse_resource

MAX_RUNS = 256
SWEEP_ANNOTATION = f"{GROUP}/sweep-values"
_SPEC_FIELDS = [field.alias for field in Spec.model_fields.values()]
# A resource that was read back from a cluster has such labels and annotations, which describe the earlier run.
_STALE_PREFIXES = ("kubectl.kubernetes.io/", f"{GROUP}/")


def parse_sweeps(arguments: Sequence[str]) -> list[dict[str, object]]:
    """Returns every combination of the swept values. A comma inside brackets belongs to its value."""
    axes = {key: re.split(r",(?![^\[]*\])", str(text)) for key, text in keys.parse_assignments(arguments).items()}
    for key, values in axes.items():
        if "" in values or len(set(values)) < len(values):
            raise keys.invalid(f"--sweep {key} has an empty or repeated value. Write it as {key}=a,b.")
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise keys.invalid(f"the sweep has {count} combinations, over the limit of {MAX_RUNS}. Split it.")
    return [dict(zip(axes, combination, strict=True)) for combination in itertools.product(*axes.values())]


def expand(document: Object, settings: Mapping[str, object], sweeps: list[dict[str, object]]) -> list[Object]:
    """Returns a resource for each combination, with fresh names and one label for all, or raises InputError."""
    if both := settings.keys() & sweeps[0].keys():
        raise keys.invalid(f"{both.pop()} is both set and swept. Keep one.")
    old = document.get("metadata") or {}
    stem = str(old.get("name") or old.get("generateName") or "run")[:52].rstrip("-")
    batch, resources = f"{stem}-{secrets.token_hex(3)}", []
    for index, values in enumerate(sweeps):
        labels, annotations = (
            {key: value for key, value in (old.get(part) or {}).items() if not key.startswith(_STALE_PREFIXES)}
            for part in ("labels", "annotations")
        )
        metadata = {
            "name": f"{batch}-{index}" if values else batch,
            "labels": labels | {SWEEP_LABEL: batch},
            "annotations": annotations | ({SWEEP_ANNOTATION: json.dumps(values)} if values else {}),
        }
        resource = {key: value for key, value in document.items() if key != "status"} | {"metadata": metadata}
        resource["spec"] = _with_settings(copy.deepcopy(document.get("spec")), {**settings, **values})
        spec = parse_resource(resource).spec
        if not spec.probe_only:
            spec.checked_request()
        # The API server takes only the canonical spelling of each value.
        resource["spec"] = spec.manifest() | {"overrides": _nulls_as_text(keys.flatten(spec.overrides))}
        resources.append(resource)
    return resources


def _nulls_as_text(overrides: dict[str, object]) -> dict[str, object]:
    """Spells each null as text, because a client-side `kubectl apply` drops real nulls."""
    return {key: "null" if value is None else value for key, value in overrides.items()}


def _with_settings(spec: object, settings: Mapping[str, object]) -> object:
    """Puts each setting in its spec field, or else in `overrides`. A malformed spec is left for the parser."""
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
