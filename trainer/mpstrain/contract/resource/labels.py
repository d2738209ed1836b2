"""Decides which of a run's labels are passed on to the objects that are made for it.

Admission policies and cost reports go by labels, so a run's claim, Job, pods and helper pods all carry them.
"""

from collections.abc import Mapping

from mpstrain.contract.resource.spec import GROUP, SWEEP_LABEL

KUEUE_PREFIX = "kueue.x-k8s.io/"
# Velero would otherwise restore a Job or a pod beside the one that the operator makes for the restored run.
NOT_IN_BACKUPS = {"velero.io/exclude-from-backup": "true"}

_NEVER_PASSED_ON = (
    # Argo CD, Flux and Helm take whatever has these labels for their own, and would prune it.
    "app.kubernetes.io/instance",
    "app.kubernetes.io/managed-by",
    "argocd.argoproj.io/",
    "helm.",
    "kustomize.",
    "applyset.",
    # These say where one object came from.
    "velero.io/backup-name",
    "velero.io/restore-name",
    # Kubernetes and the operator select pods by these.
    "batch.kubernetes.io/",
    f"{GROUP}/",
)
_JOB_CONTROLLERS_OWN = ("job-name", "controller-uid")


def passed_on(labels: Mapping[str, str], *, with_queue: bool) -> dict[str, str]:
    """Returns the labels to pass on. Kueue's go only to an object that Kueue is meant to manage."""
    left_out = _NEVER_PASSED_ON if with_queue else (*_NEVER_PASSED_ON, KUEUE_PREFIX)
    return {
        name: value
        for name, value in labels.items()
        if name == SWEEP_LABEL or not (name.startswith(left_out) or name in _JOB_CONTROLLERS_OWN)
    }
