"""Defines the operator's settings, which the chart writes into one JSON file. `values.yaml` has the defaults."""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from mpstrain.api.pod import GraceSeconds, Reference, Resources, Texts, Toleration, UserId
from mpstrain.api.schema import Quantity, Strict, multiplied
from mpstrain.api.spec import Natural, Positive, Spec, explain
from mpstrain.api.status import Allocation
from mpstrain.config.keys import invalid


class Images(Strict):
    """Names the images of a run's containers."""

    trainer: str
    mps: str
    pull_policy: Literal["Always", "IfNotPresent", "Never"]


class Gpu(Strict):
    """Says how a run's pod asks for its GPU."""

    allocation: Allocation | Literal["auto"]
    device_class_name: str
    resource_name: str
    # A pod names this RuntimeClass only if the cluster has it.
    runtime_class_name: str
    host_pid: bool = Field(alias="hostPID")


class Platform(Strict):
    """Says what the cluster forbids."""

    # The cluster chooses each pod's UID and group, so a pod must name none.
    assigned_user_ids: bool
    # The operator may add affinity rules of its own to a pod.
    affinity_rules: bool


class RunDefaults(Strict):
    """Holds the values that apply where a resource sets none of its own."""

    resources: Resources
    sidecar_resources: Resources
    tolerations: list[Toleration]
    image_pull_secrets: list[Reference]
    storage_class_name: str
    storage_size: Quantity
    run_as_user: UserId
    fs_group: UserId
    shm_size: Quantity
    termination_grace_period_seconds: GraceSeconds
    node_selector: Texts
    priority_class_name: str = Field(pattern=r"^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$", max_length=253)
    scheduler_name: str = Field(pattern=r"^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$", max_length=253)
    queue_name: str = Field(pattern=r"^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$", max_length=63)
    gpu_start_seconds: Positive | None = None
    start_deadline_seconds: Positive | None = None
    ttl_seconds_after_finished: Natural | None = None

    def sized_for(self, spec: Spec) -> "RunDefaults":
        """Returns the defaults with each of the trainer's amounts multiplied by the number of members."""
        count = len(spec.members or [None])
        resources = {
            part: {name: multiplied(amount, count) for name, amount in amounts.items()}
            for part, amounts in self.resources
        }
        sizes = {"shm_size": multiplied(self.shm_size, count), "storage_size": multiplied(self.storage_size, count)}
        return self.model_copy(update=sizes | {"resources": Resources(**resources)})


class Settings(Strict):
    """Holds all that the chart tells the operator."""

    # An empty list stands for every namespace.
    namespaces: list[str]
    # The namespace and the name of the ConfigMap that adds up GPU time, with a slash between them.
    ledger: str
    workers: int = Field(ge=1)
    progress_seconds: float = Field(gt=0)
    relist_seconds: float = Field(gt=0)
    images: Images
    gpu: Gpu
    platform: Platform
    run_defaults: RunDefaults


def load_settings(path: Path) -> Settings:
    """Reads and checks the file. Raises InputError."""
    try:
        return Settings.model_validate_json(path.read_bytes())
    except OSError as error:
        raise invalid(f"cannot read the settings in {path}: {error.strerror}.") from None
    except ValidationError as error:
        raise invalid(f"{' '.join(explain(error, Settings))} Correct the chart's values.") from None
