"""Names the files in a run directory, and reads its two JSON files."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError, model_validator

from mpstrain.contract.config import keys
from mpstrain.contract.config.keys import invalid
from mpstrain.contract.config.registry import find_task
from mpstrain.contract.config.settings import TrainConfig, TrainRequest
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.evidence import Record
from mpstrain.contract.report.reasons import Reason
from mpstrain.host.origin import Origin, absolute
from mpstrain.results import migrations

CONFIG = "run_config.json"
SUMMARY = "run_summary.json"
EARLIER_SUMMARY = "run_summary.earlier.json"
CHECKPOINTS = "checkpoints"
BEST_POLICY = "best_policy.safetensors"
ONNX = "policy.onnx"
DESCRIPTION = "policy.json"
NAN_DUMP = "nan_dump.npz"
LOG = "mpstrain.log"
# A pack's directory has this file, its log, and a run directory for each member.
MEMBERS = "members.json"
# These two files lie inside a checkpoint.
POLICY = "policy.safetensors"
REPLAY = "replay.bin"

Model = TypeVar("Model", bound=BaseModel)


class FromANewerRelease(InputError):
    """A newer release wrote the file. It is sound, so it must not be set aside as damaged."""


class RunConfig(Record):
    """Records the configuration that a run used. It is stored as `run_config.json`."""

    schema_version: Literal[3] = 3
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
    # Format 1 has none.
    origin: Origin | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_todays_format(cls, stored: object) -> object:
        return migrations.upgraded(stored) if isinstance(stored, dict) else stored

    def config(self) -> TrainConfig:
        return TrainRequest(self.task, self.algorithm, self.simulator).config(self._values_here())

    def request(self) -> TrainRequest:
        """Returns what the user asked for."""
        given = {key: value for key, value in self._values_here().items() if key in self.given}
        return TrainRequest(self.task, self.algorithm, self.simulator, given)

    def not_given(self) -> dict[str, object]:
        return {key: value for key, value in self.values.items() if key not in self.given}

    def task_values(self, beside: "RunConfig") -> dict[str, object]:
        """Returns the `env.*` keys in a form that can be compared. A default that only the other run has counts too."""
        config = self.config()
        if (values := built_in_task_values(config)) is not None:
            return values
        theirs = {key: value for key, value in beside.not_given().items() if key.startswith("env.")}
        env = keys.defaults_beneath(config.env, theirs, {}) | dict(config.env)
        return keys.flatten({"env": keys.keyword_arguments(env)})

    def same_task(self, other: "RunConfig") -> bool:
        """Returns whether the other run's simulator state means the same in this run."""
        same_kind = (self.task, self.simulator) == (other.task, other.simulator)
        return same_kind and self.task_values(beside=other) == other.task_values(beside=self)

    def _values_here(self) -> dict[str, object]:
        return _with_paths(self.task, self.values, self.origin.find) if self.origin else self.values


def built_in_task_values(config: TrainConfig) -> dict[str, object] | None:
    """Returns every `env.*` key of a built-in task, with absolute paths. Returns None for any other task."""
    options = config.task_options()
    if options is None:
        return None
    return _with_paths(config.task, keys.flatten({"env": options.model_dump(mode="json")}), absolute)


def _with_paths(task: str, values: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    files = {key: values[key] for key in find_task(task).file_keys if values.get(key)}
    return {**values} | {
        key: list(map(change, named)) if isinstance(named, list) else change(named) for key, named in files.items()
    }


def checkpoint_name(iteration: int) -> str:
    return f"iteration-{iteration:09d}"


def checkpoints(directory: Path) -> list[Path]:
    """Returns the run's checkpoints, with the newest first."""
    return sorted((directory / CHECKPOINTS).glob("iteration-" + "[0-9]" * 9), reverse=True)


def require_run(directory: Path) -> None:
    if not (directory / CONFIG).exists() and not (directory / SUMMARY).exists():
        raise invalid(f"{directory} is not a run directory: it has no {CONFIG}. Give the path of training.log_dir.")


def read_if_sound(model: type[Model], path: Path) -> Model | None:
    try:
        return read(model, path)
    except InputError:
        return None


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
