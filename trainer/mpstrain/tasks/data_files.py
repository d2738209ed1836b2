"""Finds the data that a task reads while it is imported and built, so that a run can tell when that has changed."""

import contextlib
import os
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

from mpstrain.tasks.own_source import is_installed

# A simulator reads these itself, where Python cannot see it. So one counts if a key or the source names it.
_MODELS = (".xml", ".urdf", ".mjcf", ".sdf", ".usd", ".usda")
_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".txt")
_ARRAYS = (".csv", ".tsv", ".npy", ".npz", ".h5", ".pkl", ".pt", ".pth", ".safetensors", ".onnx")
_DATA = (*_MODELS, *_SETTINGS, *_ARRAYS)

# Python cannot remove an audit hook, so there is one for the process. It adds to the last of these, if there is any.
_listeners: list[set[Path]] = []


class DataFiles:
    def __init__(self) -> None:
        self._opened: set[Path] = set()
        self._began = time.time()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        _install_hook()
        return _listening(self._opened)

    @staticmethod
    def not_watching() -> contextlib.AbstractContextManager[None]:
        return _listening(set())

    def found(self, texts: Iterable[str], folders: Collection[Path], *, with_models: bool) -> list[Path]:
        """`texts` may name files, from any of the project's `folders`. What the task has written itself is left out."""
        names = [text for text in texts if text.lower().endswith(_DATA) and text.isprintable()]
        named = {_normal(folder / os.path.expanduser(name)) for name in names for folder in folders}  # noqa: PTH111
        files = {file for file in self._opened if file in named or any(_is_shown_in(f, file) for f in folders)}
        if with_models:
            models = [file for file in named if file.suffix.lower() in _MODELS and os.path.isfile(file)]  # noqa: PTH113
            files.update(models, *map(_included_by, models))
        return sorted(file for file in files if self._was_there(file) and not is_installed(file))

    def _was_there(self, file: Path) -> bool:
        with contextlib.suppress(OSError):
            return (
                file.is_file() and os.access(file, os.R_OK) and not self._began <= file.stat().st_mtime <= time.time()
            )
        return False


def _is_shown_in(folder: Path, file: Path) -> bool:
    """Hidden folders, caches and a package's metadata are the tools' files, and not the task's."""
    parts = file.relative_to(folder).parts if file.is_relative_to(folder) and folder != folder.parent else ["."]
    return not any(part.startswith(".") or part.endswith("-info") or "cache" in part.lower() for part in parts)


def _included_by(model: Path) -> list[Path]:
    if mujoco := sys.modules.get("mujoco"):
        with contextlib.suppress(mujoco.FatalError, ValueError):
            return list(map(_normal, mujoco.mju_getXMLDependencies(str(model))))
    return []


def _normal(path: str | Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100


@contextlib.contextmanager
def _listening(opened: set[Path]) -> Iterator[None]:
    _listeners.append(opened)
    try:
        yield
    finally:
        _listeners.pop()


@cache
def _install_hook() -> None:
    def hear(event: str, arguments: tuple[object, ...]) -> None:
        if _listeners and event == "open" and isinstance(file := arguments[0], str | os.PathLike):
            name, flags = os.fsdecode(file), arguments[2]
            if name.lower().endswith(_DATA) and isinstance(flags, int) and not flags & (os.O_WRONLY | os.O_RDWR):
                _listeners[-1].add(_normal(name))

    sys.addaudithook(hear)
