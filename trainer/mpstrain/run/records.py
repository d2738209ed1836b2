"""Reads and writes a run's JSON records. A stored config of any format comes out as today's `Config`."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, PlainSerializer, PlainValidator, RootModel, ValidationError

from mpstrain.api.errors import InputError, Reason
from mpstrain.api.report import Record, Summary
from mpstrain.config.config import Config, Inputs, WorkingDirectory
from mpstrain.host.files import write_atomically
from mpstrain.run import layout, migrations

Model = TypeVar("Model", bound=BaseModel)


class FromANewerRelease(InputError):
    """A newer release wrote the file. It is sound, so it must not be set aside as damaged."""


class _ConfigRecord(Record):
    schema_version: Literal[3] = 3
    mpstrain_version: str
    run_id: str
    algorithm: str
    task: str
    simulator: str
    given: list[str]
    values: dict[str, Any]
    origin: WorkingDirectory | None = None
    inputs: Inputs | None = None


_SAME_NAMES = _ConfigRecord.model_fields.keys() - {"schema_version", "origin"}


def _as_config(stored: object) -> Config:
    if isinstance(stored, Config):
        return stored
    record = _ConfigRecord.model_validate(migrations.migrated_config(stored))
    return Config(**{name: getattr(record, name) for name in _SAME_NAMES}, started_in=record.origin)


def _as_record(config: Config) -> _ConfigRecord:
    return _ConfigRecord(**{name: getattr(config, name) for name in _SAME_NAMES}, origin=config.started_in)


# A record's field of this type holds a `Config`, and stores it as `run_config.json` does.
StoredConfig = Annotated[Config, PlainValidator(_as_config), PlainSerializer(_as_record)]
_ConfigFile = RootModel[StoredConfig]


def read_config(directory: Path) -> Config:
    return read(_ConfigFile, directory / layout.CONFIG).root


def config_if_sound(directory: Path) -> Config | None:
    found = read_if_sound(_ConfigFile, directory / layout.CONFIG)
    return found.root if found else None


def write_config(directory: Path, config: Config) -> None:
    write(_as_record(config), directory / layout.CONFIG)


def read_summary(directory: Path) -> Summary:
    return read(Summary, directory / layout.SUMMARY)


def summary_if_sound(directory: Path) -> Summary | None:
    return read_if_sound(Summary, directory / layout.SUMMARY)


def read(model: type[Model], path: Path) -> Model:
    try:
        return model.model_validate_json(path.read_bytes())
    except OSError as error:
        problem = f"cannot be read: {error.strerror}."
    except ValidationError as error:
        if any(item["loc"][-1:] == ("schema_version",) for item in error.errors()):
            message = f"{path} is from a newer mpstrain. Upgrade this one."
            raise FromANewerRelease(Reason.CHECKPOINT_UNREADABLE, message) from None
        problem = "is damaged."
    raise InputError(Reason.CHECKPOINT_UNREADABLE, f"{path} {problem}")


def read_if_sound(model: type[Model], path: Path) -> Model | None:
    try:
        return read(model, path)
    except InputError:
        return None


def write(record: BaseModel, path: Path) -> None:
    write_atomically(path, record.model_dump_json(indent=2).encode())
