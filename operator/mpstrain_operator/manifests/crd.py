"""Generates the CustomResourceDefinition from the API's models.

The API server and the Python code thus check a resource by the same rules. `make generate` writes it into the chart.

The definition keeps fields that it does not know, because a rollback puts it back over runs that a later release has
stored. An admission policy therefore does what the API server otherwise would, and refuses a mistyped field.
"""

from typing import Any

from pydantic import BaseModel

from mpstrain.api.spec import GROUP, KIND, MUTABLE_FIELDS, NAME_LENGTH, NAME_PATTERN, PLURAL, VERSION, Spec
from mpstrain.api.status import Status

Schema = dict[str, Any]

# Without the annotation, an uninstall would delete every run and its evidence.
_METADATA = {"name": f"{PLURAL}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}}

_COLUMNS = (
    ("Phase", "string", ".status.phase", 0),
    ("Reason", "string", ".status.reason", 0),
    ("MPS", "string", '.status.conditions[?(@.type=="MpsValidated")].reason', 0),
    ("Progress", "string", ".status.progress.summary", 0),
    ("Task", "string", ".spec.task", 1),
    ("Node", "string", ".status.pod.node", 1),
    ("Retries", "integer", ".status.retries", 1),
    ("Return", "number", ".status.progress.meanReturn", 1),
    ("Steps/s", "number", ".status.progress.stepsPerSecond", 1),
    ("GPU", "string", ".status.evidence.cudaProcessSharing.learnerGpuUuid", 1),
    ("Server", "integer", ".status.evidence.cudaProcessSharing.serverPid", 1),
    ("Age", "date", ".metadata.creationTimestamp", 0),
)


def definition() -> Schema:
    """Returns the whole CustomResourceDefinition."""
    spec = schema_of(Spec, defaults=True)
    # These rules sit on `spec`, because a rule on a field itself would let the field be removed.
    spec["x-kubernetes-validations"] += [
        {
            "rule": f"has(self.{f}) ? has(oldSelf.{f}) && self.{f} == oldSelf.{f} : !has(oldSelf.{f})",
            "message": f"{f} cannot change after creation; make a new run, with initFrom to go on from this one",
        }
        for f in spec["properties"]
        if f not in MUTABLE_FIELDS
    ]
    status = schema_of(Status, defaults=False)
    # The list is atomic, as on a Job. As a map, the API server would track an owner for each field on every write.
    status["properties"]["conditions"]["x-kubernetes-list-type"] = "atomic"
    name_rule = {
        "rule": f"size(self.metadata.name) <= {NAME_LENGTH} && self.metadata.name.matches('{NAME_PATTERN}')",
        "message": f"the name must have at most {NAME_LENGTH} lower-case letters, digits and dashes",
    }
    root = {
        "type": "object",
        "description": "One training run on one GPU, with evidence that CUDA MPS was in effect.",
        "required": ["spec"],
        "x-kubernetes-validations": [name_rule],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": spec | {"description": "What to train, and where."},
            # kstatus, and so Flux, would call a resource that has no status healthy.
            "status": status | {"description": "What the operator has seen.", "default": {"observedGeneration": -1}},
        },
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "selectableFields": [{"jsonPath": ".status.phase"}],
        "additionalPrinterColumns": [
            dict(zip(("name", "type", "jsonPath", "priority"), column, strict=True)) for column in _COLUMNS
        ],
        "schema": {"openAPIV3Schema": root},
    }
    names = {"kind": KIND, "plural": PLURAL, "singular": KIND.lower()}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": _METADATA,
        "spec": {
            "group": GROUP,
            "names": names | {"shortNames": ["cmt"], "categories": ["all"]},
            "scope": "Namespaced",
            "versions": [version],
        },
    }


def admission_policy() -> list[Schema]:
    """Returns the policy that refuses a field which the definition does not name, unless the run has it already."""
    spec = schema_of(Spec, defaults=True)
    variables = {
        "unknown": _unknown_fields(spec, "object.spec", "spec"),
        "stored": f"oldObject == null ? '' : {_unknown_fields(spec, 'oldObject.spec', 'spec')}",
        "added": "variables.unknown.split(' ').filter(name, name != '' && !(name in variables.stored.split(' ')))",
    }
    rule = {"apiGroups": [GROUP], "apiVersions": [VERSION], "operations": ["CREATE", "UPDATE"], "resources": [PLURAL]}
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [
            {
                "name": "the-spec-changes",
                "expression": "oldObject == null || object.metadata.generation != oldObject.metadata.generation",
            }
        ],
        "variables": [{"name": name, "expression": expression} for name, expression in variables.items()],
        "validations": [
            {
                "expression": "size(variables.added) == 0",
                "messageExpression": "'unknown field ' + variables.added.join(', ') + '. See kubectl explain cmt.spec'",
            }
        ],
    }
    binding = {"policyName": _METADATA["name"], "validationActions": ["Deny"]}
    return [
        {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": _METADATA, "spec": body}
        for kind, body in (("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding))
    ]


def _unknown_fields(node: Schema, value: str, path: str) -> str:
    """Returns CEL for a text with the path of each unknown field in `value`, or "" if its schema has no fields."""
    if "items" in node:
        item = f"item{path.count('.')}"
        inner = _unknown_fields(node["items"], item, path)
        return inner and f"{value}.map({item}, {inner}).join('')"
    fields = node.get("properties", {})
    parts = [f"{value}.filter(key, !(key in {list(fields)})).map(key, ' {path}.' + key).join('')"] if fields else []
    for name, child in fields.items():
        if inner := _unknown_fields(child, f"{value}['{name}']", f"{path}.{name}"):
            parts.append(f"('{name}' in {value} ? {inner} : '')")
    return " + ".join(parts)


def schema_of(model: type[BaseModel], *, defaults: bool) -> Schema:
    """Converts a model's JSON Schema to the structural form that a CRD needs, without references, nulls or unions."""
    whole = model.model_json_schema()

    def convert(node: Schema) -> Schema:
        node = {key: value for key, value in node.items() if key not in ("title", "$defs", "propertyNames")}
        if "$ref" in node:
            return convert(whole["$defs"][node.pop("$ref").rpartition("/")[2]] | node)
        choices = [choice for choice in node.pop("anyOf", ()) if choice.get("type") != "null"]
        if len(choices) == 1:
            return convert(choices[0] | node)
        if choices:
            node |= {"x-kubernetes-int-or-string": True, "pattern": choices[1]["pattern"], "minimum": 0}
        if "const" in node:
            node["enum"] = [node.pop("const")]
        default = node.pop("default", None)
        if defaults and isinstance(default, bool | int | str):
            node["default"] = default
        if (limit := node.pop("exclusiveMaximum", 2**63)) < 2**63:
            node["maximum"] = limit - 1
        if "properties" in node:
            node["properties"] = {name: convert(child) for name, child in node["properties"].items()}
        if "items" in node:
            node["items"] = convert(node["items"])
        values = node.pop("additionalProperties", False)
        if values is True or "properties" in node:
            node["x-kubernetes-preserve-unknown-fields"] = True
        elif values:
            node["additionalProperties"] = convert(values)
        return node

    return convert(whole)
