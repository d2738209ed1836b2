"""Tells why the API server refused an object.

Where Kubernetes gives the cause only as text, its own opening words are matched. They have spaces, so no name that a
user chose can be mistaken for them.
"""

import re
from collections.abc import Iterator

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.quantities import parse_quantity
from mpstrain_operator.objects import Object
from mpstrain_operator.plan.model import Cause, Refusal

_FORBIDDEN = re.compile(r'.*?\S+ "[^"]*" is forbidden: ')
_QUOTA = re.compile(r"exceeded quota: |failed quota: |status unknown for quota: |insufficient quota to ")
_POD_SECURITY = 'violates PodSecurity "'
_WEBHOOK = 'admission webhook "'


def is_invalid_object(refusal: Refusal) -> bool:
    """Returns whether trying again cannot help. A policy answers with the same codes, but it or a label may change."""
    if _WEBHOOK in refusal.message:
        return False
    return refusal.code in (400, 413) or (refusal.code == 422 and refusal.names_fields)


def cause_of_refusal(message: str, default_reason: Reason) -> Cause:
    # The prefix names the pod, differently at each try, and keeping it would cause a status write each time.
    message = _FORBIDDEN.sub("", message, count=1)
    if _QUOTA.match(message):
        return Cause(Reason.QUOTA_EXCEEDED, message)
    return Cause(Reason.POD_SECURITY if message.startswith(_POD_SECURITY) else default_reason, message)


def limit_range_advice(resource: Object, job: Object, limit_ranges: tuple[Object, ...]) -> str:
    """Names each container that a LimitRange refuses, and the setting to change. The API server names neither."""
    own = resource["spec"].get("pod", {}).get("resources", {})
    pod = job["spec"]["template"]["spec"]
    sentences = []
    for container in (*pod.get("initContainers", ()), *pod["containers"]):
        for part, amount, rule in _broken_rules(container.get("resources", {}), limit_ranges):
            if container["name"] != "trainer":
                setting = f"the chart's runDefaults.sidecarResources.{part}.{amount}"
            elif amount in own.get(part, {}):
                setting = f"spec.pod.resources.{part}.{amount}"
            else:
                setting = f"the chart's runDefaults.resources.{part}.{amount}, or spec.pod.resources"
            sentences.append(f"Container {container['name']} {rule}: change {setting}.")
    return " ".join([*sentences, "Then make the run again."]) if sentences else ""


def _broken_rules(resources: Object, limit_ranges: tuple[Object, ...]) -> Iterator[tuple[str, str, str]]:
    """Yields `requests` or `limits`, the amount's name, and the rule that it breaks."""
    requests, limits = (
        {name: parse_quantity(value) for name, value in resources.get(part, {}).items()}
        for part in ("requests", "limits")
    )
    for limit_range in limit_ranges:
        source = f"LimitRange {limit_range['metadata']['name']}"
        for rules in (rules for rules in limit_range["spec"].get("limits") or () if rules["type"] == "Container"):
            for name, least in rules.get("min", {}).items():
                if name in requests and requests[name] < parse_quantity(least):
                    yield "requests", name, f"must request at least {least} of {name}, by {source}"
            for name, most in rules.get("max", {}).items():
                if name in limits and limits[name] > parse_quantity(most):
                    yield "limits", name, f"may have at most {most} of {name}, by {source}"
            for name, ratio in rules.get("maxLimitRequestRatio", {}).items():
                if name in limits and name in requests and limits[name] > requests[name] * parse_quantity(ratio):
                    yield "requests", name, f"may have a {name} limit of at most {ratio} times its request, by {source}"
