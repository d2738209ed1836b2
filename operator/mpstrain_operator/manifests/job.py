"""Builds a run's Job. `templates/job.yaml.j2` gives its shape, and this module works out the values that fill it."""

import json

from mpstrain.api.errors import ExitCode
from mpstrain.api.pod import INIT_DIR, MPS_DIR, RUNS_DIR
from mpstrain.api.spec import NOT_IN_BACKUPS, QUEUE_LABEL, Spec, mounted_label
from mpstrain.api.status import Allocation, Output
from mpstrain.config.members import MemberRequest
from mpstrain.config.request import Request
from mpstrain_operator.manifests import placement
from mpstrain_operator.manifests.identity import inherited_labels, own_labels, owner_reference
from mpstrain_operator.manifests.placement import GpuAccess, gpu_request, requirements
from mpstrain_operator.manifests.rendering import render
from mpstrain_operator.objects import BUILT_FOR_ANNOTATION, OWN_SUSPENSION_ANNOTATION, REPORT_PORT, Object
from mpstrain_operator.settings import Settings

# A service mesh's proxy never exits, and so would hold the GPU after the trainer has ended.
_NO_MESH_LABELS = {"sidecar.istio.io/inject": "false", "kuma.io/sidecar-injection": "disabled"}
_NO_MESH_ANNOTATIONS = {"linkerd.io/inject": "disabled", "consul.hashicorp.com/connect-inject": "false"}
# An autoscaler would otherwise evict a run whenever a cheaper node could hold it.
_NO_CONSOLIDATION = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}

_KERNEL_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "WARP_CACHE_PATH": "warp",
    "CUDA_CACHE_PATH": "cuda",
}


def job(
    resource: Object, spec: Spec, output: Output, settings: Settings, gpu: GpuAccess, one_node_claim: str | None
) -> Object:
    """Returns the Job, which has the resource's name."""
    pod, defaults = spec.pod, settings.run_defaults.sized_for(spec)
    request = gpu_request(resource, spec, settings, gpu)
    allocation, gpu_claim, gpu_limit = request.allocation, request.container_claims, request.limit
    volumes, mounts = _volumes_and_mounts(spec, output)
    claims = [volume["persistentVolumeClaim"]["claimName"] for volume in volumes if "persistentVolumeClaim" in volume]
    # The device plugin gives a GPU to one container. That is the sidecar, which hands it on by an env file.
    env_file = gpu.env_file if spec.uses_mps and allocation == "devicePlugin" else None
    grace_seconds = pod.termination_grace_period_seconds
    return render(
        "job",
        **_common_values(resource, spec, output, settings, allocation, claims),
        spec=spec,
        mps=spec.uses_mps,
        allocation=allocation,
        gpu_claims=request.pod_claims,
        signals=[ExitCode.SIGINT.value, ExitCode.SIGTERM.value],
        host_pid=settings.gpu.host_pid,
        runtime_class=gpu.runtime_class if gpu_limit else None,
        priority_class=pod.priority_class_name or defaults.priority_class_name or None,
        scheduler=pod.scheduler_name or defaults.scheduler_name or None,
        node_selector=placement.node_selector(spec, settings) or None,
        tolerations=placement.tolerations(spec, settings),
        affinity=placement.affinity(spec, settings, one_node_claim),
        grace_seconds=defaults.termination_grace_period_seconds if grace_seconds is None else grace_seconds,
        shm_size=pod.shm_size or defaults.shm_size,
        env_file=env_file,
        sidecar_resources=requirements(defaults.sidecar_resources, None, gpu_limit) | gpu_claim,
        trainer_resources=requirements(defaults.resources, pod.resources, {} if env_file else gpu_limit) | gpu_claim,
        args=_arguments(spec, output, allocation),
        env=_environment(spec, output),
        report_port=REPORT_PORT,
        volumes=volumes,
        mounts=mounts,
    )


def recall_job(resource: Object, spec: Spec, output: Output, settings: Settings) -> Object:
    """Returns the Job that reads from the claim how a restored run had finished."""
    return render(
        "recall",
        **_common_values(resource, spec, output, settings, None, [output.claim_name] if output.claim_name else []),
        args=[_escape(word) for word in (*_train_arguments(spec, output), "--recall")],
        resources=requirements(settings.run_defaults.sidecar_resources, None, {}),
        runs_directory=RUNS_DIR,
    )


def _common_values(
    resource: Object, spec: Spec, output: Output, settings: Settings, allocation: Allocation | None, claims: list[str]
) -> Object:
    labels = inherited_labels(resource, settings, with_queue=True) | NOT_IN_BACKUPS
    pod_labels = _NO_MESH_LABELS | inherited_labels(resource, settings, with_queue=False) | NOT_IN_BACKUPS
    mounted_labels = {mounted_label(claim): "true" for claim in claims}
    built_for = {
        "processSharing": "mps" if spec.uses_mps else "none",
        "allocation": allocation,
        "output": None if spec.probe_only else output.manifest(),
    }
    return {
        "name": resource["metadata"]["name"],
        "namespace": resource["metadata"]["namespace"],
        "owner": owner_reference(resource),
        "labels": labels | own_labels(resource),
        "annotations": {
            BUILT_FOR_ANNOTATION: json.dumps(built_for),
            OWN_SUSPENSION_ANNOTATION: json.dumps(spec.suspend),
        },
        "pod_labels": pod_labels | spec.pod.labels | mounted_labels | own_labels(resource),
        "pod_annotations": _NO_MESH_ANNOTATIONS | _NO_CONSOLIDATION | spec.pod.annotations,
        "output": output,
        "suspend": spec.suspend or QUEUE_LABEL in labels,
        "refusals": [ExitCode.BAD_INPUT.value, ExitCode.PROBE_REFUSED.value],
        "images": settings.images,
        "pull_secrets": [{"name": name} for name in output.access.image_pull_secrets] if output.access else [],
        "code_directory": _code_directory(spec),
    }


def _arguments(spec: Spec, output: Output, allocation: Allocation | None) -> list[str]:
    """Returns the arguments of `mpstrain`. Where there is no sidecar, `mps run` provides the daemon around them."""
    words = ["probe", "--json"] if spec.probe_only else _train_arguments(spec, output)
    if spec.uses_mps and allocation == "inContainer":
        paths = (f"--pipe-dir={MPS_DIR}/pipe", f"--log-dir={MPS_DIR}/log", "--failure-file=/dev/termination-log")
        words = ["mps", "run", *paths, "--", "mpstrain", *words]
    return [_escape(word) for word in words]


def _code_directory(spec: Spec) -> str | None:
    """Returns the folder to which `kubectl mpstrain submit --code` uploaded the user's code."""
    return f"{RUNS_DIR}/code/{spec.code.sha256}" if spec.code else None


def _environment(spec: Spec, output: Output) -> list[Object]:
    """Returns the variables that a user may override. The Job's template adds those that a user may not."""
    # A user's own image may set neither. torch looks up USER, since the pod's UID is in no /etc/passwd.
    defaults = {"HOME": "/tmp", "USER": "mpstrain"}
    if output.access and output.claim_name and spec.device == "cuda":
        # Compiled kernels outlive the pod. They are code, so runs on one claim share them only if they share a UID.
        caches = f"{RUNS_DIR}/kernel_caches_{output.access.run_as_user or 'assigned'}"
        defaults |= {name: f"{caches}/{folder}" for name, folder in _KERNEL_CACHES.items()}
    variables = {name: {"name": name, "value": value} for name, value in defaults.items()}
    variables |= {variable.name: variable.manifest() for variable in spec.pod.env}
    if code := _code_directory(spec):
        rest = variables.get("PYTHONPATH", {}).get("value")
        variables["PYTHONPATH"] = {"name": "PYTHONPATH", "value": f"{code}:{rest}" if rest else code}
    return [item | {"value": _escape(item["value"])} if "value" in item else item for item in variables.values()]


def _train_arguments(spec: Spec, output: Output) -> list[str]:
    log_dir = f"training.log_dir={RUNS_DIR}/{output.path}"
    if not spec.members:
        return ["train", *_request(spec, output).argv(), log_dir]
    members = [MemberRequest.of(name, _request(trainer, output)) for name, trainer in spec.trainers().items()]
    return ["train", *(member.argument() for member in members), log_dir]


def _request(spec: Spec, output: Output) -> Request:
    request, source = spec.request(), spec.init_from
    if source is None:
        return request
    root = RUNS_DIR if source.claim_name in (None, output.claim_name) else INIT_DIR
    start = {"training.init_from": f"{root}/{source.path}", "training.init_weights_only": source.weights_only}
    return request.with_keys(start)


def _escape(text: str) -> str:
    """Makes text arrive as it was typed. Kubernetes expands $(NAME) in arguments and variables, and reads $$ as $."""
    return text.replace("$", "$$")


def _volumes_and_mounts(spec: Spec, output: Output) -> tuple[list[Object], list[Object]]:
    """Returns the pod's volumes and the trainer's mounts of them.

    A claim becomes one volume however often it is mounted, because a pod that lists a claim twice never starts.
    """
    claims: dict[str, Object] = {}
    others: list[Object] = []
    mounts: list[Object] = []

    def mount_claim(claim: str, path: str, read_only: bool) -> None:
        source = {"claimName": claim, "readOnly": True}
        volume = claims.setdefault(claim, {"name": f"claim-{len(claims)}", "persistentVolumeClaim": source})
        # Unless the volume itself is read-only, fsGroup regroups every file on it.
        volume["persistentVolumeClaim"]["readOnly"] &= read_only
        mounts.append({"name": volume["name"], "mountPath": path, "readOnly": read_only})

    if output.claim_name:
        mount_claim(output.claim_name, RUNS_DIR, False)
    elif not spec.probe_only:
        others.append({"name": "runs", "emptyDir": {}})
        mounts.append({"name": "runs", "mountPath": RUNS_DIR})
    if spec.init_from and spec.init_from.claim_name and spec.init_from.claim_name != output.claim_name:
        mount_claim(spec.init_from.claim_name, INIT_DIR, True)
    for index, mount in enumerate(spec.pod.mounts):
        if mount.claim_name:
            mount_claim(mount.claim_name, mount.mount_path, mount.read_only)
        else:
            others.append({"name": f"config-{index}", "configMap": {"name": mount.config_map_name}})
            mounts.append({"name": f"config-{index}", "mountPath": mount.mount_path, "readOnly": True})
        mounts[-1] |= {"subPath": mount.sub_path} if mount.sub_path else {}
    return [*claims.values(), *others], mounts
