"""Lists everything that must exist for a run to train, in the order in which the controller creates it."""

import json

from mpstrain.api.spec import NOT_IN_BACKUPS, OUTPUT_ANNOTATION, SOURCE_ANNOTATION, Spec, Storage
from mpstrain.api.status import Output
from mpstrain_operator.manifests.identity import inherited_labels, output_of, own_labels, owner_reference, unique_name
from mpstrain_operator.manifests.job import job
from mpstrain_operator.manifests.placement import GpuAccess
from mpstrain_operator.manifests.rendering import render
from mpstrain_operator.objects import Object
from mpstrain_operator.settings import Settings


def claims(
    resource: Object, spec: Spec, settings: Settings, gpu: GpuAccess, restored: Output | None = None
) -> list[Object]:
    """Returns the claim for the results, unless the run brings its own or keeps none, and under DRA one for a GPU.

    A restored run brings its own. An empty claim of that name would keep the backup's from being restored.
    """
    output, needed = output_of(resource, spec, settings), []
    if output.claim_name and not restored and not (spec.storage and spec.storage.claim_name):
        needed.append(results_claim(resource, spec, output, settings))
    if spec.device == "cuda" and gpu.allocation == "dra":
        needed.append(gpu_claim_template(resource, settings, gpu.dra_version))
    return needed


def workload(
    resource: Object,
    spec: Spec,
    settings: Settings,
    gpu: GpuAccess,
    one_node_claim: str | None = None,
    restored: Output | None = None,
) -> list[Object]:
    """Returns the run's claims and then its Job, which comes last because it needs them."""
    output = output_of(resource, spec, settings, restored)
    shares_a_claim = output.claim_name and spec.storage and spec.storage.claim_name
    return [
        *claims(resource, spec, settings, gpu, restored),
        *([bookmark(resource, output, settings)] if shares_a_claim else []),
        job(resource, spec, output, settings, gpu, one_node_claim),
    ]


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


def bookmark(resource: Object, output: Output, settings: Settings) -> Object:
    """Returns the ConfigMap by which results are found on a claim that does not carry the run's name and labels."""
    source = resource["metadata"].get("annotations", {}).get(SOURCE_ANNOTATION)
    return render(
        "bookmark",
        name=output.path,
        namespace=resource["metadata"]["namespace"],
        labels=inherited_labels(resource, settings, with_queue=True) | own_labels(resource),
        annotations={OUTPUT_ANNOTATION: json.dumps(output.manifest())}
        | ({SOURCE_ANNOTATION: source} if source else {}),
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
