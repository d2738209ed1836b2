"""Names the files in a run directory, and reads its two JSON files."""

from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.config.settings import TrainConfig, TrainRequest
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.evidence import Record
from mpstrain.contract.report.reasons import Reason

CONFIG = "run_config.json"
SUMMARY = "run_summary.json"
EARLIER_SUMMARY = "run_summary.earlier.json"
CHECKPOINTS = "checkpoints"
BEST_POLICY = "best_policy.safetensors"
ONNX = "policy.onnx"
NAN_DUMP = "nan_dump.npz"
# These two files lie inside a checkpoint.
POLICY = "policy.safetensors"
REPLAY = "replay.bin"

Model = TypeVar("Model", bound=BaseModel)


class FromANewerRelease(InputError):
    """A newer release wrote the file. It is sound, so it must not be set aside as damaged."""


class RunConfig(Record):
    """Records the configuration that a run used. It is stored as `run_config.json`."""

    schema_version: Literal[1] = 1
    mpstrain_version: str
    # The ID stays the same when the run is resumed.
    run_id: str
    algorithm: str
    task: str
    simulator: str
    # These are the keys that the user set.
    given: list[str]
    # This holds every key, with the value that was used.
    values: dict[str, Any]

    def config(self, overrides: dict[str, object] | None = None) -> TrainConfig:
        return TrainRequest(self.task, self.algorithm, self.simulator, overrides or {}).config(self.values)

    def same_task(self, other: "RunConfig") -> bool:
        """Returns whether the other run's simulator state means the same in this run."""
        return (self.task, self.simulator, self.config().env) == (other.task, other.simulator, other.config().env)


def checkpoint_name(iteration: int) -> str:
    return f"iteration-{iteration:09d}"


def checkpoints(directory: Path) -> list[Path]:
    """Returns the run's checkpoints, with the newest first."""
    return sorted((directory / CHECKPOINTS).glob("iteration-" + "[0-9]" * 9), reverse=True)


def require_run(directory: Path) -> None:
    if not (directory / CONFIG).exists() and not (directory / SUMMARY).exists():
        raise invalid(f"{directory} is not a run directory: it has no {CONFIG}. Give the path of training.log_dir.")


def read(model: type[Model], path: Path) -> Model:
    try:
        return model.model_validate_json(path.read_bytes())
    except OSError as error:
        problem = f"cannot be read: {error.strerror}."
    except ValidationError as error:
        newer = any(item["loc"][-1:] == ("schema_version",) for item in error.errors())
        if newer:
            message = f"{path} is from a newer mpstrain. Upgrade this one."
            raise FromANewerRelease(Reason.CHECKPOINT_UNREADABLE, message) from None
        problem = "is damaged."
    raise InputError(Reason.CHECKPOINT_UNREADABLE, f"{path} {problem}")
