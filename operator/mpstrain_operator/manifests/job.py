"""Builds a run's Job. `templates/job.yaml.j2` gives its shape, and this module works out the values that fill it."""

import json

from mpstrain.contract.report.errors import ExitCode
from mpstrain.contract.resource.labels import NOT_IN_BACKUPS
from mpstrain.contract.resource.spec import QUEUE_LABEL, Spec, mounted_label
from mpstrain.contract.resource.status import Output
from mpstrain_operator.manifests import placement, trainer
from mpstrain_operator.manifests.cluster import GpuAccess
from mpstrain_operator.manifests.gpu_request import gpu_request
from mpstrain_operator.manifests.metadata import inherited_labels, own_labels, owner_reference
from mpstrain_operator.manifests.rendering import render
from mpstrain_operator.manifests.requirements import requirements
from mpstrain_operator.manifests.volumes import volumes_and_mounts
from mpstrain_operator.objects import BUILT_FOR_ANNOTATION, OWN_SUSPENSION_ANNOTATION, REPORT_PORT, Object
from mpstrain_operator.settings import Settings

# A service mesh's proxy never exits, and so would hold the GPU after the trainer has ended.
_NO_MESH_LABELS = {"sidecar.istio.io/inject": "false", "kuma.io/sidecar-injection": "disabled"}
_NO_MESH_ANNOTATIONS = {"linkerd.io/inject": "disabled", "consul.hashicorp.com/connect-inject": "false"}


def job(
    resource: Object, spec: Spec, output: Output, settings: Settings, gpu: GpuAccess, one_node_claim: str | None
) -> Object:
    """Returns the Job, which has the resource's name."""
    metadata, pod, defaults = resource["metadata"], spec.pod, settings.run_defaults.sized_for(spec)
    request = gpu_request(resource, spec, settings, gpu)
    allocation, gpu_claim, gpu_limit = request.allocation, request.container_claims, request.limit
    labels = inherited_labels(resource, settings, with_queue=True) | NOT_IN_BACKUPS
    pod_labels = _NO_MESH_LABELS | inherited_labels(resource, settings, with_queue=False) | NOT_IN_BACKUPS
    volumes, mounts = volumes_and_mounts(spec, output)
    claims = [volume["persistentVolumeClaim"]["claimName"] for volume in volumes if "persistentVolumeClaim" in volume]
    mounted_labels = {mounted_label(claim): "true" for claim in claims}
    built_for = {
        "processSharing": "mps" if spec.uses_mps else "none",
        "allocation": allocation,
        "output": None if spec.probe_only else output.manifest(),
    }
    grace_seconds = pod.termination_grace_period_seconds
    return render(
        "job",
        name=metadata["name"],
        namespace=metadata["namespace"],
        owner=owner_reference(resource),
        labels=labels | own_labels(resource),
        annotations={BUILT_FOR_ANNOTATION: json.dumps(built_for), OWN_SUSPENSION_ANNOTATION: json.dumps(spec.suspend)},
        pod_labels=pod_labels | pod.labels | mounted_labels | own_labels(resource),
        pod_annotations=_NO_MESH_ANNOTATIONS | pod.annotations,
        spec=spec,
        output=output,
        mps=spec.uses_mps,
        allocation=allocation,
        gpu_claims=request.pod_claims,
        suspend=spec.suspend or QUEUE_LABEL in labels,
        refusals=[ExitCode.BAD_INPUT.value, ExitCode.PROBE_REFUSED.value],
        signals=[ExitCode.SIGINT.value, ExitCode.SIGTERM.value],
        images=settings.images,
        host_pid=settings.gpu.host_pid,
        runtime_class=gpu.runtime_class if gpu_limit else None,
        pull_secrets=[{"name": name} for name in output.access.image_pull_secrets] if output.access else [],
        priority_class=pod.priority_class_name or defaults.priority_class_name or None,
        node_selector=placement.node_selector(spec, settings) or None,
        tolerations=placement.tolerations(spec, settings),
        affinity=placement.affinity(spec, settings, one_node_claim),
        grace_seconds=defaults.termination_grace_period_seconds if grace_seconds is None else grace_seconds,
        shm_size=pod.shm_size or defaults.shm_size,
        pin_resources=requirements(defaults.sidecar_resources, None, gpu_limit),
        sidecar_resources=requirements(defaults.sidecar_resources, None, {}) | gpu_claim,
        trainer_resources=requirements(defaults.resources, pod.resources, gpu_limit) | gpu_claim,
        args=trainer.arguments(spec, output, allocation),
        env=trainer.environment(spec, output),
        code_directory=trainer.code_directory(spec),
        report_port=REPORT_PORT,
        volumes=volumes,
        mounts=mounts,
    )
