"""Finds the clips that `env.motion_file` names."""

from collections.abc import Sequence
from pathlib import Path

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason


def list_files(given: str | Sequence[str]) -> list[Path]:
    paths = [Path(name).expanduser() for name in ([given] if isinstance(given, str) else given)]
    return [file for path in paths for file in (_clips_in(path) if path.is_dir() else [path])]


def _clips_in(folder: Path) -> list[Path]:
    shown = sorted(path for path in folder.rglob("*") if not any(map(_is_hidden, path.relative_to(folder).parts)))
    # Pickles count only where there is nothing else, so that the reader can say how to convert them.
    for suffixes in ((".npz", ".csv"), (".pkl",)):
        if found := [path for path in shown if path.suffix.lower() in suffixes]:
            return found
    raise InputError(Reason.INVALID_TASK, f"the folder {folder} holds no .npz or .csv file. Name one that has clips.")


def _is_hidden(name: str) -> bool:
    return name.startswith(".")
