"""Defines `spec.pod`, the few parts of a pod that a run may set. The GPU, MPS and privileges are not among them."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from mpstrain.api.schema import PATH_PART, Name, Quantity, RelativePath, Rule, Strict, Whole

RUNS_DIR = "/runs"
INIT_DIR = "/init-from"
MPS_DIR = "/mps"
# The kubelet gives these reasons for a container whose image it cannot get.
IMAGE_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "RegistryUnavailable")

_OWN_VARIABLES = "^(CUDA_MPS_|NVIDIA_|MPSTRAIN_REPORT_|CUDA_VISIBLE_DEVICES$)"
# No mount may cover our paths, the kernel's, the driver's, or the folder through which the container toolkit hands out
# GPUs.
_OWN_PATHS = (
    f"^(({RUNS_DIR}|{INIT_DIR}|{MPS_DIR}|/dev|/proc|/sys|/usr/local/nvidia)(/|$)"
    "|(/tmp|/usr|/usr/local|/var|/var/run|/run)/?$|(/var)?/run/nvidia)"
)
# With these, some container runtimes add devices or lift confinement.
_POWERFUL_ANNOTATIONS = (
    "cdi.k8s.io/",
    "nvidia.cdi.k8s.io/",
    "devices.gke.io/",
    "io.kubernetes.cri-o.",
    "container.apparmor.security.beta.kubernetes.io/",
)
_AMOUNTS = ["cpu", "memory", "ephemeral-storage"]

Amounts = Annotated[
    dict[str, Quantity], Field(max_length=8, json_schema_extra={"propertyNames": {"enum": [*_AMOUNTS]}})
]
Texts = Annotated[dict[str, str], Field(max_length=64)]
UserId = Annotated[int, Field(ge=1, lt=2**31), Whole]
GraceSeconds = Annotated[int, Field(ge=0, le=86400), Whole]


class Resources(Strict):
    requests: Amounts = Field({}, description="The cpu, memory and ephemeral-storage to reserve.")
    limits: Amounts = Field({}, description="The most cpu, memory and ephemeral-storage to use.")

    rules = (
        Rule(
            " && ".join(f"(!has(self.{f}) || self.{f}.all(k, k in {_AMOUNTS}))" for f in ("requests", "limits")),
            lambda r: {*r.requests, *r.limits} <= {*_AMOUNTS},
            "only cpu, memory and ephemeral-storage can be set; the operator requests the run's one GPU",
        ),
    )


class KeyRef(Strict):
    name: Name = Field(description="The object's name.")
    key: str = Field(min_length=1, max_length=253, description="The key in it.")
    optional: bool | None = Field(None, description="Start even if it is missing.")


class ValueFrom(Strict):
    secret_key_ref: KeyRef | None = Field(None, description="A key of a Secret.")
    config_map_key_ref: KeyRef | None = Field(None, description="A key of a ConfigMap.")

    rules = (
        Rule(
            "has(self.secretKeyRef) != has(self.configMapKeyRef)",
            lambda v: (v.secret_key_ref is None) != (v.config_map_key_ref is None),
            "set one of secretKeyRef and configMapKeyRef",
        ),
    )


class EnvVar(Strict):
    name: str = Field(max_length=253, pattern=r"^[-._a-zA-Z][-._a-zA-Z0-9]*$", description="Its name.")
    value: str | None = Field(
        None, max_length=32768, pattern=r"^[^\x00]*$", description="Its text. $(NAME) is not expanded."
    )
    value_from: ValueFrom | None = Field(None, description="Where to read its text instead.")

    rules = (
        Rule(
            f"!self.name.matches('{_OWN_VARIABLES}')",
            lambda e: not re.match(_OWN_VARIABLES, e.name),
            "the operator sets CUDA_MPS_*, CUDA_VISIBLE_DEVICES, NVIDIA_* and MPSTRAIN_REPORT_*; remove it",
        ),
        Rule(
            "!has(self.value) || !has(self.valueFrom)",
            lambda e: e.value is None or e.value_from is None,
            "set value or valueFrom, not both",
        ),
    )


class Mount(Strict):
    mount_path: str = Field(
        max_length=256, pattern=rf"^(/{PATH_PART})+/?$", description="An absolute path in the trainer."
    )
    claim_name: Name | None = Field(None, description="The PersistentVolumeClaim to mount.")
    config_map_name: Name | None = Field(None, description="The ConfigMap to mount.")
    sub_path: RelativePath | None = Field(None, description="Mount only this part of it.")
    read_only: bool = Field(True, description="False lets the trainer write, and fsGroup regroup the claim.")

    rules = (
        Rule(
            "has(self.claimName) != has(self.configMapName)",
            lambda m: (m.claim_name is None) != (m.config_map_name is None),
            "set one of claimName and configMapName",
        ),
        Rule(
            f"!self.mountPath.matches('{_OWN_PATHS}')",
            lambda m: not re.match(_OWN_PATHS, m.mount_path),
            f"mountPath would cover {MPS_DIR}, {RUNS_DIR}, {INIT_DIR}, /dev, /tmp or the driver's files; "
            "choose another, such as /data",
        ),
    )


class Toleration(Strict):
    key: str | None = Field(None, max_length=317, description="The taint's key.")
    operator: Literal["Equal", "Exists"] | None = Field(None, description="How to match it.")
    value: str | None = Field(None, max_length=63, description="The taint's value.")
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = Field(
        None, description="The taint's effect."
    )
    toleration_seconds: int | None = Field(None, description="How long to bear NoExecute.")


class Reference(Strict):
    name: Name = Field(description="The Secret's name.")


class PodOptions(Strict):
    image: str | None = Field(
        None, max_length=512, pattern=r"^\S+$", description="The trainer's image. Unset: the chart's."
    )
    resources: Resources | None = Field(None, description="The trainer's CPU and memory.")
    env: list[EnvVar] = Field([], max_length=128, description="Variables for the trainer.")
    mounts: list[Mount] = Field([], max_length=32, description="Claims and ConfigMaps for the trainer.")
    shm_size: Quantity | None = Field(None, description="The size of /dev/shm. It counts as memory.")
    labels: Texts = Field({}, description="Labels for the pod.")
    annotations: Texts = Field({}, description="Annotations for the pod.")
    node_selector: Texts = Field({}, description="Labels that the node must have, over the chart's key by key.")
    tolerations: list[Toleration] | None = Field(None, max_length=32, description="As on a pod, beside the chart's.")
    # This is left open, because its schema alone is ten times the size of the rest. The API server checks it with the
    # Job.
    affinity: dict[str, Any] | None = Field(None, description="As on a pod.")
    priority_class_name: Name | None = Field(None, description="As on a pod.")
    scheduler_name: Name | None = Field(None, description="As on a pod, for a scheduler such as KAI or Volcano.")
    image_pull_secrets: list[Reference] | None = Field(
        None, max_length=16, description="As on a pod, beside the chart's."
    )
    service_account_name: Name | None = Field(None, description="As on a pod. Its token is not mounted.")
    run_as_user: UserId | None = Field(None, description="The UID of every container. Never root.")
    fs_group: UserId | None = Field(None, description="The group that is given the volumes.")
    termination_grace_period_seconds: GraceSeconds | None = Field(
        None, description="The time to write a checkpoint when the pod is stopped."
    )

    rules = (
        Rule(
            "!has(self.labels) || self.labels.all(k, !k.startsWith('mpstrain.dev/'))",
            lambda p: not any(key.startswith("mpstrain.dev/") for key in p.labels),
            "labels under mpstrain.dev/ are the operator's; remove them",
        ),
        Rule(
            "!has(self.annotations) || self.annotations.all(k, "
            + " && ".join(f"!k.startsWith('{prefix}')" for prefix in _POWERFUL_ANNOTATIONS)
            + ")",
            lambda p: not any(key.startswith(_POWERFUL_ANNOTATIONS) for key in p.annotations),
            f"annotations cannot grant devices or privileges; remove {'*, '.join(_POWERFUL_ANNOTATIONS)}*",
        ),
    )
