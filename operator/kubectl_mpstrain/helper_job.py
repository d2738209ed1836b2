"""Builds the Job whose pod mounts a claim for the plugin.

It is a Job and not a bare pod, so that the cluster removes it even if the plugin is killed.
"""

from kubectl_mpstrain.client import Object
from mpstrain.contract.resource.labels import NOT_IN_BACKUPS
from mpstrain.contract.resource.pod import RUNS_DIR
from mpstrain.contract.resource.quantities import parse_quantity
from mpstrain.contract.resource.spec import GROUP, mounted_label
from mpstrain.contract.resource.status import Access, HelperPlacement

HELPER_LABEL = f"{GROUP}/helper"
CONTAINER = "helper"
_LIFETIME_S = 6 * 3600
_REQUEST_AND_LIMIT = {"cpu": ("10m", "1"), "memory": ("64Mi", "512Mi")}


def few_resources(limit_rules: list[Object]) -> Object:
    """Returns the helper's small requests and limits, moved into the bounds that the LimitRanges' rules set."""
    resources: Object = {"requests": {}, "limits": {}}
    for name, own in _REQUEST_AND_LIMIT.items():
        least, most, ratios = (
            [rules[bound][name] for rules in limit_rules if name in rules.get(bound, {})]
            for bound in ("min", "max", "maxLimitRequestRatio")
        )
        request, limit = (min([max([amount, *least], key=parse_quantity), *most], key=parse_quantity) for amount in own)
        resources["requests"][name], resources["limits"][name] = limit if ratios else request, limit
    return resources


def helper_job(
    name: str,
    run_labels: dict[str, str],
    command: list[str],
    claim: str,
    access: Access,
    placement: HelperPlacement,
    *,
    read_only: bool,
) -> Object:
    """Returns a Job that runs `command` with the claim mounted, as the user who owns the results."""
    own_labels = {HELPER_LABEL: name, mounted_label(claim): "true", "sidecar.istio.io/inject": "false"}
    labels = run_labels | NOT_IN_BACKUPS | own_labels
    where = placement.manifest()
    identity = {"runAsUser": access.run_as_user, "runAsGroup": access.fs_group, "fsGroup": access.fs_group}
    container = {
        "name": CONTAINER,
        "image": access.image,
        "command": command,
        "resources": where.pop("resources"),
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": "runs", "mountPath": RUNS_DIR}],
    }
    pod: Object = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "imagePullSecrets": [{"name": secret} for secret in access.image_pull_secrets],
        **where,
        "securityContext": {
            "runAsNonRoot": True,
            **{field: number for field, number in identity.items() if number is not None},
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [{"name": "runs", "persistentVolumeClaim": {"claimName": claim, "readOnly": read_only}}],
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": _LIFETIME_S,
            "ttlSecondsAfterFinished": 0,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }
