"""Builds the Job whose pod mounts a claim for the plugin.

It is a Job and not a bare pod, so that the cluster removes it even if the plugin is killed.
"""

from kubectl_mpstrain.client import Object
from mpstrain.contract.resource.pod import RUNS_DIR
from mpstrain.contract.resource.spec import GROUP
from mpstrain.contract.resource.status import Access

HELPER_LABEL = f"{GROUP}/helper"
CONTAINER = "helper"
_LIFETIME_S = 6 * 3600


def helper_job(
    name: str,
    command: list[str],
    claim: str,
    access: Access,
    *,
    read_only: bool,
    node_selector: dict[str, str],
    affinity: Object | None,
) -> Object:
    """Returns a Job that runs `command` with the claim mounted, as the user who owns the results."""
    labels = {HELPER_LABEL: name, "sidecar.istio.io/inject": "false"}
    container = {
        "name": CONTAINER,
        "image": access.image,
        "command": command,
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}},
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
        "nodeSelector": node_selector,
        # The volume may be within reach of tainted GPU nodes alone.
        "tolerations": [{"operator": "Exists", "effect": "NoSchedule"}],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": access.run_as_user,
            "runAsGroup": access.fs_group,
            "fsGroup": access.fs_group,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [{"name": "runs", "persistentVolumeClaim": {"claimName": claim, "readOnly": read_only}}],
    }
    if affinity is not None:
        pod["affinity"] = affinity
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
