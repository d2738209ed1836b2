"""Gives a task its model, its clips and its source as a run holds them, and records those that it reads afresh.

Whatever a run has recorded and does not hold must be the same here, or the task is refused.
"""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from mpstrain.api.errors import InputError, Reason
from mpstrain.config.config import Input, Inputs, WorkingDirectory
from mpstrain.tasks.data_files import DataFiles
from mpstrain.tasks.own_source import Module, OwnSource

log = logging.getLogger(__name__)

WAY_ON = (
    "Put it back as it was, or start a new run from this one with training.init_from=RUN "
    "training.init_weights_only=true. To play the policy with the task as it is now, add --task."
)


@dataclass(frozen=True)
class StoredInputs:
    """Tells a process where a task was started, and what a run holds of it."""

    started_in: WorkingDirectory
    recorded: Inputs | None = None
    # The copies lie in this folder.
    folder: Path | None = None
    # If this is false, the folder's source is a stranger's, and is never run.
    runs_source: bool = False
    # If this is false, the keys may name other files, so a copy serves only where its original is asked for.
    has_same_keys: bool = True


class InputStore:
    def __init__(self, stored: StoredInputs) -> None:
        self._stored, self._recorded = stored, stored.recorded or Inputs()
        self._root = Path(stored.started_in.working_directory)
        self._names: dict[tuple[str, str], str] = {}
        self._copies: dict[str, tuple[Input, bytes]] = {}
        self._source: OwnSource | None = None
        self._data = DataFiles()

    def take_over_imports(self, package: str | None) -> None:
        """From now on, the user's own modules come from the run. `package` is theirs even if it is installed."""
        for name, sha256 in self._recorded.data.items():
            if _sha256_of_file(self._root / name) != sha256:
                raise _changed(self._root / name, "has changed or gone")
        modules = {}
        for name, entry in self._recorded.modules.items() if self._stored.runs_source else ():
            if (source := self._copy(_source_copy(name, entry), entry)) is not None:
                modules[name] = Module(self._root / entry.origin, source)
        edited = [
            str(path) for path, source in modules.values() if _sha256_of_file(path) not in (None, _sha256(source))
        ]
        if edited:
            log.warning(
                "the run uses its own copy of %s, without your edits since. To train with them, start a new run, as "
                "with training.init_from. To play with them, add --task.",
                ", ".join(edited),
            )
        self._source = OwnSource(package, modules)
        self._source.install()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Notes the data that a task reads in the block. A built-in one reads none."""
        return self._data.watching() if self._source else contextlib.nullcontext()

    def keep(self, name: str, origin: Sequence[object], read: Callable[[], bytes]) -> bytes:
        """Is the `Keep` of a task's context."""
        relative = self._stored.started_in.relative
        place = ", ".join(relative(part) if isinstance(part, Path) else str(part) for part in origin if part)
        # A factory may build several robots.
        number = sum(kind == name for kind, _ in self._names)
        name = self._names.setdefault((name, place), name.replace(".", f"-{number + 1}.") if number else name)
        if name not in self._copies:
            entry = self._recorded.copies.get(name)
            entry = entry if entry and (self._stored.has_same_keys or entry.origin == place) else None
            data = self._copy(name, entry) if entry else None
            if entry is None or data is None:
                with self._data.not_watching():
                    data = read()
                if entry and _sha256(data) != entry.sha256:
                    raise _changed(place, f"has changed, and the run's copy {name} is missing or damaged,")
            self._copies[name] = entry or Input(origin=place, sha256=_sha256(data)), data
        return self._copies[name][1]

    def modules(self) -> dict[str, Input]:
        """Returns the user's modules so far. Raises InputError for one that is not as the run has recorded it."""
        if not self._source:
            return {}
        self._source.follow_imports()
        found = dict(self._recorded.modules if self._stored.runs_source else {})
        for name, (path, source) in self._source.modules.items():
            found[name] = Input(origin=self._stored.started_in.relative(path), sha256=_sha256(source))
            if self._recorded.modules.get(name, found[name]).sha256 != found[name].sha256:
                raise _changed(path, "has changed")
        return dict(sorted(found.items()))

    def record(self, keys: Mapping[str, object]) -> tuple[Inputs, dict[str, bytes]]:
        """Returns what the built task has read, and the copies by their names. `keys` are its `env.*` keys."""
        modules, own = self.modules(), self._source.modules if self._source else {}
        files = {name: data for name, (_, data) in self._copies.items()}
        files |= {_source_copy(name, modules[name]): module.source for name, module in own.items()}
        copies = {name: entry for name, (entry, _) in self._copies.items()}
        data = self._data_hashes(keys.values(), own.values()) if self._source else {}
        return Inputs(copies=copies, modules=modules, data=data), files

    def _data_hashes(self, values: Iterable[object], modules: Iterable[Module]) -> dict[str, str]:
        texts, folders = [*values], {self._root}
        for module in modules:
            texts += module.constants()
            folders.add(module.path.parent)
        hashes = dict(self._recorded.data)
        kinds = {(PurePath(name).parent, PurePath(name).suffix) for name in hashes if self._stored.has_same_keys}
        # A robot's task holds a copy of the model that it names.
        found = self._data.found(
            (text for text in texts if isinstance(text, str)), folders, with_models=not self._copies
        )
        for file in found:
            if (name := self._stored.started_in.relative(file)) not in hashes:
                if (PurePath(name).parent, file.suffix) in kinds:
                    raise _changed(file, "has been added")
                hashes[name] = _sha256_of_file(file) or ""
        return hashes

    def _copy(self, name: str, entry: Input) -> bytes | None:
        file = self._stored.folder and self._stored.folder / name
        with self._data.not_watching(), contextlib.suppress(OSError):
            if file and file.is_file() and _sha256(data := file.read_bytes()) == entry.sha256:
                return data
        return None


def _source_copy(module: str, entry: Input) -> str:
    ending = "/__init__.py" if PurePath(entry.origin).name == "__init__.py" else ".py"
    return f"source/{module.replace('.', '/')}{ending}"


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _sha256_of_file(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _changed(what: object, how: str) -> InputError:
    return InputError(Reason.CONFIG_MISMATCH, f"the task's {what} {how} since the run was trained. {WAY_ON}")
