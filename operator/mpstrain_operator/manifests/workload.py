"""Lists everything that must exist for a run to train, in the order in which the controller creates it."""

from mpstrain.contract.resource.spec import Spec
from mpstrain_operator.manifests.claims import gpu_claim_template, results_claim
from mpstrain_operator.manifests.job import GpuAccess, job
from mpstrain_operator.manifests.output import output_of
from mpstrain_operator.objects import Object
from mpstrain_operator.settings import Settings


def storage(resource: Object, spec: Spec, settings: Settings) -> list[Object]:
    """Returns the claim for the results, or nothing if the run brings its own claim or keeps no results."""
    output = output_of(resource, spec, settings)
    if output.claim_name is None or (spec.storage and spec.storage.claim_name):
        return []
    return [results_claim(resource, spec, output, settings)]


def workload(resource: Object, spec: Spec, settings: Settings, gpu: GpuAccess) -> list[Object]:
    """Returns the run's claims and then its Job, which comes last because it needs them. Raises InputError."""
    output = output_of(resource, spec, settings)
    claims = storage(resource, spec, settings)
    if spec.device == "cuda" and gpu.allocation == "dra":
        claims.append(gpu_claim_template(resource, output, settings))
    return [*claims, job(resource, spec, output, settings, gpu)]
