"""Builds what a run needs: its claim, its GPU claim and its Job. Nothing here talks to the cluster."""

import json
from dataclasses import dataclass, replace
from typing import Any

from kubernetes.utils.quantity import parse_quantity

from mpstrain.contract.report.errors import ExitCode
from mpstrain.contract.resource import spec as resource
from mpstrain.contract.resource.pod import INIT_DIR, MPS_DIR, RUNS_DIR, Resources
from mpstrain.contract.resource.spec import Spec, Storage
from mpstrain.contract.resource.status import Access, Allocation, Output
from mpstrain_operator.objects import MANAGED, QUEUE_LABEL, RECORD_ANNOTATION, REPORT_PORT, Object
from mpstrain_operator.placement import affinity, tolerations
from mpstrain_operator.rendering import render
from mpstrain_operator.settings import Settings

# A proxy that never exits would hold the GPU.
_NO_MESH_LABELS = {"sidecar.istio.io/inject": "false", "kuma.io/sidecar-injection": "disabled"}
_NO_MESH_ANNOTATIONS = {"linkerd.io/inject": "disabled", "consul.hashicorp.com/connect-inject": "false"}
# Argo CD and Helm take whatever has these labels for their own, and would prune it.
_TRACKING = ("app.kubernetes.io/instance", "argocd.argoproj.io/", "helm.", "kustomize.", "applyset.")
_KERNEL_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "WARP_CACHE_PATH": "warp",
    "CUDA_CACHE_PATH": "cuda",
}


@dataclass(frozen=True)
class GpuAccess:
    """How this cluster hands out a GPU."""

    allocation: Allocation
    runtime_class: str | None = None


def output_of(run: Object, spec: Spec, settings: Settings) -> Output:
    pod, defaults, storage = spec.pod, settings.run_defaults, spec.storage or Storage()
    path = f"{run['metadata']['name']}-{run['metadata']['uid'][:8]}"
    secrets = defaults.image_pull_secrets if pod.image_pull_secrets is None else pod.image_pull_secrets
    return Output(
        claim_name=None if spec.probe_only or storage.ephemeral else storage.claim_name or path,
        path=path,
        access=Access(
            image=settings.images.mps,
            image_pull_secrets=[secret.name for secret in secrets],
            run_as_user=pod.run_as_user or defaults.run_as_user,
            fs_group=pod.fs_group or defaults.fs_group,
        ),
    )


def results_claim(run: Object, spec: Spec, settings: Settings) -> list[Object]:
    """None, where the run brings its own or keeps nothing."""
    output, storage, defaults = output_of(run, spec, settings), spec.storage or Storage(), settings.run_defaults
    if output.claim_name is None or storage.claim_name:
        return []
    # It carries the run's labels, so that `fetch` can find it by them when the run is gone.
    labels = {k: v for k, v in run["metadata"].get("labels", {}).items() if not k.startswith(_TRACKING)}
    claim = render(
        "claim",
        output=output,
        namespace=run["metadata"]["namespace"],
        labels=labels | _labels(run),
        annotations={resource.OUTPUT_ANNOTATION: json.dumps(output.manifest())},
        storage_class=storage.storage_class_name or defaults.storage_class_name or None,
        size=defaults.storage_size if storage.size is None else storage.size,
    )
    return [claim]


def workload(run: Object, spec: Spec, settings: Settings, gpu: GpuAccess) -> list[Object]:
    """In the order of their creation; the Job is the last. Raises InputError."""
    metadata, output = run["metadata"], output_of(run, spec, settings)
    pod, defaults = spec.pod, settings.run_defaults
    allocation = gpu.allocation if spec.device == "cuda" else None
    queueing = {k: v for k, v in metadata.get("labels", {}).items() if k.startswith("kueue.x-k8s.io/")}
    common = {
        "output": output,
        "namespace": metadata["namespace"],
        "owner": {"apiVersion": resource.API_VERSION, "kind": resource.KIND, "controller": True}
        | {"name": metadata["name"], "uid": metadata["uid"]},
    }
    claimed = {"claims": [{"name": "gpu"}]} if allocation == "dra" else {}
    counted = {settings.gpu.resource_name: 1} if allocation in ("devicePlugin", "inContainer") else {}
    volumes, mounts = _storage(spec, output)
    code = f"{RUNS_DIR}/code/{spec.code.sha256}" if spec.code else None
    record = {
        "processSharing": "mps" if spec.uses_mps else "none",
        "allocation": allocation,
        "output": None if spec.probe_only else output.manifest(),
    }
    grace = pod.termination_grace_period_seconds
    job = render(
        "job",
        **common,
        name=metadata["name"],
        labels=queueing | _labels(run),
        annotations={RECORD_ANNOTATION: json.dumps(record)},
        pod_labels=_NO_MESH_LABELS | pod.labels | _labels(run),
        pod_annotations=_NO_MESH_ANNOTATIONS | pod.annotations,
        spec=spec,
        mps=spec.uses_mps,
        allocation=allocation,
        suspend=spec.suspend or QUEUE_LABEL in queueing,
        refusals=[ExitCode.BAD_INPUT.value, ExitCode.PROBE_REFUSED.value],
        signals=[ExitCode.SIGINT.value, ExitCode.SIGTERM.value],
        images=settings.images,
        host_pid=settings.gpu.host_pid,
        runtime_class=gpu.runtime_class if counted else None,
        pull_secrets=[{"name": name} for name in output.access.image_pull_secrets] if output.access else [],
        tolerations=tolerations(spec, settings),
        affinity=affinity(spec),
        grace_seconds=defaults.termination_grace_period_seconds if grace is None else grace,
        shm_size=pod.shm_size or defaults.shm_size,
        pin_resources=_resources(defaults.sidecar_resources, None, counted),
        sidecar_resources=_resources(defaults.sidecar_resources, None, {}) | claimed,
        trainer_resources=_resources(defaults.resources, pod.resources, counted) | claimed,
        args=[_as_typed(word) for word in _arguments(spec, output, allocation)],
        env=_environment(spec, output, code),
        code_directory=code,
        report_port=REPORT_PORT,
        volumes=volumes,
        mounts=mounts,
    )
    if allocation != "dra":
        return [*results_claim(run, spec, settings), job]
    gpu_claim = render("gpu-claim", **common, labels=_labels(run), device_class=settings.gpu.device_class_name)
    return [*results_claim(run, spec, settings), gpu_claim, job]


def _labels(run: Object) -> dict[str, str]:
    return MANAGED | {resource.RUN_LABEL: run["metadata"]["name"]}


def _as_typed(text: str) -> str:
    """Kubernetes expands $(NAME) in arguments and variables, and reads $$ as $."""
    return text.replace("$", "$$")


def _arguments(spec: Spec, output: Output, allocation: Allocation | None) -> list[str]:
    words = ["probe", "--json"]
    if not spec.probe_only:
        request = spec.checked_request()
        paths: dict[str, object] = {"training.log_dir": f"{RUNS_DIR}/{output.path}"}
        if source := spec.init_from:
            root = RUNS_DIR if source.claim_name == output.claim_name else INIT_DIR
            paths |= {"training.init_from": f"{root}/{source.path}", "training.init_weights_only": source.weights_only}
        words = ["train", *replace(request, overrides={**request.overrides, **paths}).argv()]
    if spec.uses_mps and allocation == "inContainer":
        places = (f"--pipe-dir={MPS_DIR}/pipe", f"--log-dir={MPS_DIR}/log", "--failure-file=/dev/termination-log")
        return ["mps", "run", *places, "--", "mpstrain", *words]
    return words


def _environment(spec: Spec, output: Output, code: str | None) -> list[dict[str, Any]]:
    # For images of users' own. torch looks up USER, since the pod's UID is in no /etc/passwd.
    defaults = {"HOME": "/tmp", "USER": "mpstrain"}
    if output.access and output.claim_name and spec.device == "cuda":
        # They outlive the pod. Runs that share a claim share them too, but only with their own UID, as they hold code.
        caches = f"{RUNS_DIR}/kernel_caches_{output.access.run_as_user}"
        defaults |= {name: f"{caches}/{folder}" for name, folder in _KERNEL_CACHES.items()}
    variables = {name: {"name": name, "value": value} for name, value in defaults.items()}
    variables |= {variable.name: variable.manifest() for variable in spec.pod.env}
    if code:
        rest = variables.get("PYTHONPATH", {}).get("value")
        variables["PYTHONPATH"] = {"name": "PYTHONPATH", "value": f"{code}:{rest}" if rest else code}
    return [v | {"value": _as_typed(v["value"])} if "value" in v else v for v in variables.values()]


def _resources(defaults: Resources, own: Resources | None, gpu: dict[str, int]) -> dict[str, Any]:
    own = own or Resources()
    requests, limits = defaults.requests | own.requests, defaults.limits | own.limits
    # A default must not contradict what the run has set.
    for name in requests.keys() & limits.keys():
        if parse_quantity(requests[name]) > parse_quantity(limits[name]):
            if name not in own.limits:
                limits[name] = requests[name]
            elif name not in own.requests:
                requests[name] = limits[name]
    return {"requests": requests, "limits": limits | gpu}


def _storage(spec: Spec, output: Output) -> tuple[list[Object], list[Object]]:
    """Volumes and the trainer's mounts. A claim is one volume however often it is mounted, or it would hang."""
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
    if spec.init_from and spec.init_from.claim_name != output.claim_name:
        mount_claim(spec.init_from.claim_name, INIT_DIR, True)
    for index, mount in enumerate(spec.pod.mounts):
        if mount.claim_name:
            mount_claim(mount.claim_name, mount.mount_path, mount.read_only)
        else:
            others.append({"name": f"config-{index}", "configMap": {"name": mount.config_map_name}})
            mounts.append({"name": f"config-{index}", "mountPath": mount.mount_path, "readOnly": True})
        mounts[-1] |= {"subPath": mount.sub_path} if mount.sub_path else {}
    return [*claims.values(), *others], mounts
