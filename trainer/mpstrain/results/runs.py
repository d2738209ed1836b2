"""Finds the runs that a report is about, beneath the paths that the user gave, and reads them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.records import Outcome, Summary
from mpstrain.results import run_files, scalars
from mpstrain.results.run_files import RunConfig


@dataclass(frozen=True)
class Run:
    name: str
    # A run that was refused has no configuration, and one that still runs has no summary.
    config: RunConfig | None
    summary: Summary | None
    points: scalars.Points

    @property
    def status(self) -> Outcome | Literal["unfinished"]:
        return self.summary.status if self.summary else "unfinished"

    @property
    def seed(self) -> object:
        return self.config.values.get("algo.seed") if self.config else None

    @cached_property
    def timings(self) -> dict[str, float]:
        """Returns the mean timings of the whole run, which must have logged a point."""
        return scalars.mean_timings(self.points, max(self.points))


def load(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """Returns each run at or beneath `paths` once, and a warning for each thing that had to be left out.

    Raises InputError for a path with no run, and for a damaged run that is itself among `paths`.
    """
    warnings: list[str] = []
    directories = list(dict.fromkeys(directory for path in paths for directory in _find(path, warnings)))
    asked_for = {path.resolve() for path in paths}
    runs = []
    for directory in directories:
        name = _name(directory, directories)
        try:
            runs.append(_read(directory, name))
        except InputError as error:
            if directory in asked_for:
                raise
            warnings.append(f"{name} is left out: {error.message}")
    if not runs:
        raise invalid(f"none of the runs can be read. {' '.join(warnings[:3])} Mend them, or give another folder.")
    return runs, list(dict.fromkeys(warnings))


def _find(path: Path, warnings: list[str]) -> list[Path]:
    fix = "Give a run's training.log_dir, or a folder above it."
    try:
        os.scandir(path).close()
    except OSError as error:
        raise invalid(f"{path} is not a run directory or a folder of runs: {error.strerror}. {fix}") from None
    if found := list(_walk(path.resolve(), set(), warnings)):
        return found
    raise invalid(
        f"{path} is not a run directory and has none beneath it: there is no {run_files.CONFIG} outside hidden "
        f"folders. {fix}"
    )


def _walk(folder: Path, visited: set[Path], warnings: list[str]) -> Iterator[Path]:
    """Links are followed, so `visited` is what ends a loop of them."""
    if folder in visited:
        return
    visited.add(folder)
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        warnings.append(f"{folder} is left out: it cannot be read: {error.strerror}.")
        return
    if any(entry.name in (run_files.CONFIG, run_files.SUMMARY) for entry in entries):
        yield folder
        return
    # Unlike Path.is_dir, this does not raise for a link into a folder that is closed to the user.
    for child in filter(os.path.isdir, entries):
        yield from _walk(child.resolve(), visited, warnings)


def _name(directory: Path, directories: Sequence[Path]) -> str:
    """Returns the folder's name, with as many of its parents as tell all the runs of that name apart."""
    namesakes = [other for other in directories if other.name == directory.name]
    depth = 1
    while len({other.parts[-depth:] for other in namesakes}) < len(namesakes):
        depth += 1
    return str(Path(*directory.parts[-depth:]))


def _read(directory: Path, name: str) -> Run:
    config, summary = directory / run_files.CONFIG, directory / run_files.SUMMARY
    return Run(
        name,
        run_files.read(RunConfig, config) if config.exists() else None,
        run_files.read(Summary, summary) if summary.exists() else None,
        scalars.read_points(directory),
    )
