"""What the chart tells the operator, in one file."""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.resource.pod import GraceSeconds, Reference, Resources, Toleration, UserId
from mpstrain.contract.resource.schema import Quantity, Strict
from mpstrain.contract.resource.spec import explain
from mpstrain.contract.resource.status import Allocation


class Images(Strict):
    trainer: str
    mps: str
    pull_policy: Literal["Always", "IfNotPresent", "Never"]


class Gpu(Strict):
    allocation: Allocation | Literal["auto"]
    device_class_name: str
    resource_name: str
    # Used where the cluster has it.
    runtime_class_name: str
    host_pid: bool = Field(alias="hostPID")


class RunDefaults(Strict):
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


class Settings(Strict):
    # Empty: all of them.
    namespaces: list[str]
    workers: int = Field(ge=1)
    progress_seconds: float = Field(gt=0)
    relist_seconds: float = Field(gt=0)
    images: Images
    gpu: Gpu
    run_defaults: RunDefaults


def load(path: Path) -> Settings:
    try:
        return Settings.model_validate_json(path.read_bytes())
    except OSError as error:
        raise invalid(f"cannot read the settings in {path}: {error.strerror}.") from None
    except ValidationError as error:
        raise invalid(f"{' '.join(explain(error, Settings))} Correct the chart's values.") from None
