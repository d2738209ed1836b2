"""Expands one resource, its settings and its sweeps into the checked resources that `submit` creates."""

import copy
import json
import secrets
from collections.abc import Mapping

from kubectl_mpstrain.client import Object
from mpstrain.api.spec import FIELD_OF_KEY, GROUP, SWEEP_LABEL, Member, Spec, parse_resource
from mpstrain.config import keys
from mpstrain.config.members import member_names

SWEEP_ANNOTATION = f"{GROUP}/sweep-values"
_SPEC_FIELDS = [field.alias for field in Spec.model_fields.values()]
# A resource that was read back from a cluster has such labels and annotations, which describe the earlier run.
_STALE_PREFIXES = ("kubectl.kubernetes.io/", f"{GROUP}/")


def expand(
    document: Object, settings: Mapping[str, object], sweeps: list[dict[str, object]], pack: int | None = None
) -> list[Object]:
    """Returns a resource for each combination, or for each `pack` of them, with fresh names and one label for all.

    Raises InputError.
    """
    if both := settings.keys() & sweeps[0].keys():
        raise keys.invalid(f"{both.pop()} is both set and swept. Keep one.")
    old = document.get("metadata") or {}
    stem = str(old.get("name") or old.get("generateName") or "run")[:52].rstrip("-")
    batch, resources = f"{stem}-{secrets.token_hex(3)}", []
    for index, values in enumerate(_packs(document, sweeps, pack) if pack else sweeps):
        labels, annotations = (
            {key: value for key, value in (old.get(part) or {}).items() if not key.startswith(_STALE_PREFIXES)}
            for part in ("labels", "annotations")
        )
        metadata = {
            "name": f"{batch}-{index}" if values else batch,
            "labels": labels | {SWEEP_LABEL: batch},
            "annotations": annotations | ({SWEEP_ANNOTATION: json.dumps(values)} if values and not pack else {}),
        }
        resource = {key: value for key, value in document.items() if key != "status"} | {"metadata": metadata}
        resource["spec"] = _with_settings(copy.deepcopy(document.get("spec")), {**settings, **values})
        spec = parse_resource(resource).spec
        if not spec.probe_only:
            spec.check_training()
        # The API server takes only the canonical spelling of each value.
        resource["spec"] = manifest = spec.manifest()
        for part in (manifest, *manifest.get("members", ())):
            part["overrides"] = _nulls_as_text(keys.flatten(part["overrides"]))
        resources.append(resource)
    return resources


def _packs(document: Object, sweeps: list[dict[str, object]], size: int) -> list[dict[str, object]]:
    """Returns, for each run, the one setting that gives it its members."""
    if not sweeps[0]:
        raise keys.invalid("--pack has no effect without --sweep. Give both.")
    if isinstance(document.get("spec"), dict) and document["spec"].get("members"):
        raise keys.invalid("--pack makes members, and the resource has its own. Remove one.")
    members = []
    for name, values in zip(member_names(sweeps), sweeps, strict=True):
        member: Object = {"name": name}
        _with_settings(member, values)
        if shared := member.keys() - {field.alias for field in Member.model_fields.values()}:
            raise keys.invalid(f"members share their {shared.pop()}, so it cannot be swept with --pack.")
        members.append(member)
    return [{"members": json.dumps(members[start : start + size])} for start in range(0, len(members), size)]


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
