"""Lists everything that must exist for a run to train, in the order in which the controller creates it."""

from mpstrain.contract.resource.spec import Spec
from mpstrain.contract.resource.status import Output
from mpstrain_operator.manifests.claims import gpu_claim_template, results_claim
from mpstrain_operator.manifests.cluster import GpuAccess
from mpstrain_operator.manifests.job import job
from mpstrain_operator.manifests.output import output_of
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
    return [
        *claims(resource, spec, settings, gpu, restored),
        job(resource, spec, output, settings, gpu, one_node_claim),
    ]
