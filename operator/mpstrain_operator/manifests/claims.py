"""Builds the two claims that a run's pod may need: one for storage, and one for a GPU under DRA."""

import json

from mpstrain.contract.resource.labels import NOT_IN_BACKUPS
from mpstrain.contract.resource.spec import OUTPUT_ANNOTATION, Spec, Storage
from mpstrain.contract.resource.status import Output
from mpstrain_operator.manifests.metadata import inherited_labels, own_labels, owner_reference, unique_name
from mpstrain_operator.manifests.rendering import render
from mpstrain_operator.objects import Object
from mpstrain_operator.settings import Settings


def results_claim(resource: Object, spec: Spec, output: Output, settings: Settings) -> Object:
    """Returns the PersistentVolumeClaim. It copies the resource's labels, so that `fetch -l` finds it afterwards."""
    storage, defaults = spec.storage or Storage(), settings.run_defaults.sized_for(spec)
    return render(
        "claim",
        output=output,
        namespace=resource["metadata"]["namespace"],
        labels=inherited_labels(resource, settings, with_queue=True) | own_labels(resource),
        annotations={OUTPUT_ANNOTATION: json.dumps(output.manifest())},
        storage_class=storage.storage_class_name or defaults.storage_class_name or None,
        size=defaults.storage_size if storage.size is None else storage.size,
    )


def gpu_claim_template(resource: Object, settings: Settings, api_version: str) -> Object:
    """Returns the ResourceClaimTemplate from which each of the run's pods gets a claim on one GPU."""
    return render(
        "gpu-claim",
        api_version=api_version,
        name=unique_name(resource),
        namespace=resource["metadata"]["namespace"],
        owner=owner_reference(resource),
        labels=inherited_labels(resource, settings, with_queue=False) | NOT_IN_BACKUPS | own_labels(resource),
        device_class=settings.gpu.device_class_name,
    )
