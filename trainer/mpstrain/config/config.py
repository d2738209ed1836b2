"""A `Config` holds all that decides a run. It is made once, by `resolve`, and everything below takes it."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from mpstrain.api import VERSION
from mpstrain.api.report import Record
from mpstrain.config import keys
from mpstrain.config.registry import find_algorithm, find_task, imported_module
from mpstrain.config.request import Request
from mpstrain.config.schema import Algo, Groups, Training
from mpstrain.config.task_options import ROOM_KEYS


class WorkingDirectory(Record):
    """Records where a run was started, so that its relative paths and its own code mean the same from anywhere."""

    working_directory: str
    python_path: tuple[str, ...] = ()

    @classmethod
    def here(cls, *tasks: str) -> Self:
        """The path is recorded only for a task that imports a module of the user's choice."""
        path = os.environ.get("PYTHONPATH", "") if any(map(imported_module, tasks)) else ""
        entries = filter(None, path.split(os.pathsep))
        return cls(working_directory=str(Path.cwd()), python_path=tuple(map(absolute, entries)))

    def exists(self) -> bool:
        return os.access(self.working_directory, os.X_OK)

    def find(self, file: str) -> str:
        """Returns a recorded file's path. If its project has moved, as from a cluster, it is looked for here."""
        if Path(file).is_relative_to(self.working_directory) and not os.access(file, os.F_OK):
            here = Path.cwd() / Path(file).relative_to(self.working_directory)
            return str(here) if here.exists() else file
        return file

    def relative(self, file: str | Path) -> str:
        """Names a file so that the name stays the same when its project moves."""
        path = Path(os.path.abspath(Path(file).expanduser()))  # noqa: PTH100
        return str(path.relative_to(self.working_directory) if path.is_relative_to(self.working_directory) else path)


class Input(Record):
    # This says where it was read. A path inside the working directory is relative.
    origin: str
    sha256: str


class Inputs(Record):
    """Records all that a task has read, beside its keys."""

    # The run holds a copy of these: the robot's model and the clips by the copy's name, and the user's own modules.
    copies: dict[str, Input] = {}  # noqa: RUF012
    modules: dict[str, Input] = {}  # noqa: RUF012
    # Any other file may be large or secret, so only its SHA-256 is kept.
    data: dict[str, str] = {}  # noqa: RUF012

    def contents(self) -> set[str]:
        return {entry.sha256 for entry in (*self.copies.values(), *self.modules.values())} | set(self.data.values())


@dataclass(frozen=True)
class Config:
    task: str
    algorithm: str
    simulator: str
    # This holds every dotted key with its value. `training`, `algo` and `env` are views of it.
    values: Mapping[str, Any]
    # These are the keys that the user set.
    given: Sequence[str] = ()
    # The ID stays the same when the run is resumed.
    run_id: str = ""
    started_in: WorkingDirectory | None = None
    mpstrain_version: str = VERSION
    # This is None until the task has been built, and in a run that did not record it.
    inputs: Inputs | None = None
    # This says where each value comes from, unless that is the plain default. It is not stored.
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)

    @cached_property
    def training(self) -> Training:
        return self._groups.training

    @cached_property
    def algo(self) -> Algo:
        return self._groups.algo

    @property
    def env(self) -> dict[str, Any]:
        """Returns the task's own keys, with their `env.` prefix, and with its files where they are now."""
        env = keys.under("env", self.values)
        return with_paths(self.task, env, self.started_in.find) if self.started_in else env

    @property
    def iterations_to_fill(self) -> int:
        """Returns for how many iterations an empty replay is filled before the first update."""
        return -(-max(self.algo.learning_starts, 1) // self.training.env_steps_per_sync)

    def request(self) -> Request:
        """Returns what the user asked for."""
        given = {key: value for key, value in {**self.values, **self.env}.items() if key in self.given}
        return Request(self.task, self.algorithm, self.simulator, given)

    def not_given(self) -> dict[str, object]:
        return {key: value for key, value in self.values.items() if key not in self.given}

    def task_values(self, beside: "Config") -> dict[str, object]:
        """Returns the `env.*` keys in a form that can be compared. A default that only the other run has counts too."""
        if options := find_task(self.task).checked_options(self.env):
            values = with_paths(self.task, keys.values_of(options, "env."), absolute)
        else:
            env = keys.defaults_beneath(self.env, keys.under("env", beside.not_given()), {}) | self.env
            values = keys.flatten({"env": keys.keyword_arguments(env)})
        return {key: value for key, value in values.items() if key not in ROOM_KEYS}

    def same_task(self, other: "Config") -> bool:
        """Returns whether the other run's simulator state means the same in this run."""
        same_kind = (self.task, self.simulator) == (other.task, other.simulator)
        same_files = not (self.inputs and other.inputs) or self.inputs.contents() == other.inputs.contents()
        return same_kind and same_files and self.task_values(beside=other) == other.task_values(beside=self)

    @cached_property
    def _groups(self) -> Groups:
        values = {key: value for key, value in self.values.items() if not key.startswith("env.")}
        return keys.build(find_algorithm(self.algorithm).groups, values)

    def __reduce__(self) -> tuple[object, ...]:
        """Leaves the views out, since their classes are made at run time and cannot be pickled."""
        return Config, tuple(getattr(self, own.name) for own in fields(self))


def with_paths(task: str, values: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Returns the values with each of a built-in task's files changed."""
    files = {key: values[key] for key in find_task(task).file_keys if values.get(key)}
    return {**values} | {
        key: list(map(change, named)) if isinstance(named, list) else change(named) for key, named in files.items()
    }


def absolute(path: str) -> str:
    """Resolves the folder but keeps the name, since a model that is a link has its meshes beside the link."""
    given = Path(path).expanduser()
    return str(given.parent.resolve() / given.name)


def derive_seed(seed: int, purpose: str, counter: int = 0) -> int:
    """Derives a random stream from the run's seed and a counter, so that a checkpoint needs only the counter.

    A generator's own state would tie a checkpoint to the kind of device that wrote it.
    """
    digest = hashlib.blake2b(f"{seed}/{purpose}/{counter}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
