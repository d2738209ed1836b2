"""Builds the two claims that a run's pod may need: one for storage, and one for a GPU under DRA."""

import json

from mpstrain.contract.resource.spec import OUTPUT_ANNOTATION, Spec, Storage
from mpstrain.contract.resource.status import Output
from mpstrain_operator.manifests.metadata import own_labels, owner_reference
from mpstrain_operator.manifests.rendering import render
from mpstrain_operator.objects import Object
from mpstrain_operator.settings import Settings

# Argo CD and Helm take whatever has these labels for their own, and would prune it.
_TRACKING_LABELS = ("app.kubernetes.io/instance", "argocd.argoproj.io/", "helm.", "kustomize.", "applyset.")


def results_claim(resource: Object, spec: Spec, output: Output, settings: Settings) -> Object:
    """Returns the PersistentVolumeClaim. It copies the resource's labels, so that `fetch -l` finds it afterwards."""
    storage, defaults = spec.storage or Storage(), settings.run_defaults
    labels = resource["metadata"].get("labels", {})
    inherited = {name: value for name, value in labels.items() if not name.startswith(_TRACKING_LABELS)}
    return render(
        "claim",
        output=output,
        namespace=resource["metadata"]["namespace"],
        labels=inherited | own_labels(resource),
        annotations={OUTPUT_ANNOTATION: json.dumps(output.manifest())},
        storage_class=storage.storage_class_name or defaults.storage_class_name or None,
        size=defaults.storage_size if storage.size is None else storage.size,
    )


def gpu_claim_template(resource: Object, output: Output, settings: Settings, api_version: str) -> Object:
    """Returns the ResourceClaimTemplate from which each of the run's pods gets a claim on one GPU."""
    return render(
        "gpu-claim",
        api_version=api_version,
        output=output,
        namespace=resource["metadata"]["namespace"],
        owner=owner_reference(resource),
        labels=own_labels(resource),
        device_class=settings.gpu.device_class_name,
    )
