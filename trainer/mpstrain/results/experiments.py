"""Finds the runs that a report is about, and groups those that repeat one experiment with different seeds."""

import math
import os
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from mpstrain.api.errors import InputError
from mpstrain.api.report import Outcome, Summary
from mpstrain.config import keys
from mpstrain.config.config import Config
from mpstrain.config.keys import invalid
from mpstrain.config.request import checked_values
from mpstrain.run import layout, records, scalars
from mpstrain.run.robustness import Robustness

# A key that is not listed here splits groups, because two curves too many mislead less than one wrong mean.
_INCIDENTAL = frozenset(
    (
        "algo.seed",
        "algo.save_interval",
        "algo.save_interval_s",
        "training.devices",
        "training.export_onnx",
        "training.keep_checkpoints",
        "training.log_dir",
        "training.logger",
        "training.nan_guard.max_fraction",
        "training.no_play",
        "training.stall_timeout_s",
        "training.threads",
    )
)
_NAMES = ("task", "algorithm", "simulator")
_DEVICE, _SHARING = "training.device", "training.cuda_process_sharing"

# An experiment is described by the text of every key that is not incidental.
_Experiment = dict[str, str]


@dataclass(frozen=True)
class Run:
    name: str
    # A run that was refused has no configuration, and one that still runs has no summary.
    config: Config | None
    summary: Summary | None
    points: scalars.Points
    # This is of the run's last policy.
    robustness: Robustness | None = None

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


def load_runs(paths: Sequence[Path]) -> tuple[list[Run], list[str]]:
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
            runs.append(_read(directory, name, warnings))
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
        f"{path} is not a run directory and has none beneath it: there is no {layout.CONFIG} outside hidden "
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
    if layout.is_run(folder):
        yield folder
        # A run may have been started in a folder that holds others.
        entries = [entry for entry in entries if entry.name not in (layout.CHECKPOINTS, layout.INPUTS)]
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


def _read(directory: Path, name: str, warnings: list[str]) -> Run:
    summary = records.read_summary(directory) if (directory / layout.SUMMARY).exists() else None
    tried = records.read_if_sound(Robustness, directory / layout.ROBUSTNESS)
    return Run(
        name,
        records.read_config(directory) if (directory / layout.CONFIG).exists() else None,
        summary,
        scalars.read_points(directory, warnings.append),
        tried if tried and summary and tried.policy_sha256 == summary.policy_sha256 else None,
    )


@dataclass(frozen=True)
class Group:
    label: str
    runs: Sequence[Run]

    @property
    def task(self) -> str | None:
        config = self.runs[0].config
        return config.task if config else None

    @property
    def completed(self) -> list[Run]:
        return [run for run in self.runs if run.status == "completed"]

    @property
    def averaged(self) -> list[Run]:
        """Returns the runs behind the mean curves: the completed ones, or until there is one, those that may still be.

        A mean ends with its shortest run, so one that was killed early would otherwise cut off all the others.
        """
        logged = [run for run in self.runs if run.points and run.status != "failed"]
        return [run for run in logged if run.status == "completed"] or logged

    @property
    def scores(self) -> list[float]:
        return [run.summary.score for run in self.completed if run.summary and run.summary.score is not None]

    @property
    def repeats_a_seed(self) -> bool:
        return len({str(run.seed) for run in self.averaged}) < len(self.averaged)


def best_first(groups: Sequence[Group]) -> list[Group]:
    """Orders each task's groups by their mean score, since those of two tasks share no scale."""
    tasks = [group.task for group in groups]
    return sorted(groups, key=lambda group: (tasks.index(group.task), -statistics.fmean(group.scores or [-math.inf])))


def one_for_each(runs: Sequence[Run]) -> list[Group]:
    return [Group(run.name, [run]) for run in runs]


def by_experiment(runs: Sequence[Run]) -> list[Group]:
    """Returns the groups in the order of their first runs. Each run that has no configuration follows on its own."""
    if len(runs) == 1:
        return one_for_each(runs)
    requests = [(run, _requested(run.config)) for run in runs if run.config]
    members: dict[tuple[tuple[str, str], ...], list[Run]] = {}
    for run, requested in requests:
        peers = [peer for peer, theirs in requests if theirs == requested]
        experiment = requested | (_observed(run) or _agreed_on(peers))
        members.setdefault(tuple(sorted(experiment.items())), []).append(run)
    experiments = [dict(items) for items in members]
    shown = _telling_keys(experiments, given={key for run in runs if run.config for key in run.config.given})
    groups = [Group(_label(own, shown), found) for own, found in zip(experiments, members.values(), strict=True)]
    return groups + one_for_each([run for run in runs if not run.config])


def _requested(config: Config) -> _Experiment:
    experiment = {name: getattr(config, name) for name in _NAMES}
    for key, value in _with_defaults(config).items():
        # The keys of a user's task are stored as they were typed, and 1e-3 is the same as 0.001.
        meant = keys.parse_value(value) if key.startswith("env.") and isinstance(value, str) else value
        if key not in _INCIDENTAL:
            experiment[key] = keys.as_text(meant)
    return experiment | {_DEVICE: _kind(experiment.get(_DEVICE, "auto"))}


def _with_defaults(config: Config) -> dict[str, object]:
    """A run of an older release has not recorded every key, which alone must not set it apart from a newer one."""
    try:
        return checked_values(config.task, config.algorithm, config.values) | dict(config.values)
    except InputError:
        # A run with keys that this release does not know can still be compared by what it recorded.
        return dict(config.values)


def _observed(run: Run) -> _Experiment:
    """Returns what `training.device=auto` turned out to be, and whether the run had MPS without asking for it."""
    sharing = run.summary.runtime_manifest.cuda_process_sharing if run.summary else None
    if not sharing or not sharing.learner_device:
        return {}
    return {_DEVICE: _kind(sharing.learner_device)} | ({_SHARING: sharing.effective} if sharing.effective else {})


def _agreed_on(peers: Sequence[Run]) -> _Experiment:
    """A run with no summary yet is taken to be where the others of its configuration ran, if that is one place."""
    known = [observed for peer in peers if (observed := _observed(peer))]
    return known[0] if known and all(observed == known[0] for observed in known) else {}


def _kind(device: str) -> str:
    """A GPU's index says nothing about the GPU, and seeds are often dealt out over the GPUs of one machine."""
    return device.partition(":")[0]


def _telling_keys(experiments: Sequence[_Experiment], given: Collection[str]) -> list[str]:
    """Returns the keys that differ, without those that nobody set and that merely follow from the others.

    Two algorithms differ in dozens of defaults, and their names say it all.
    """

    def kinds(by: Sequence[str]) -> int:
        return len({tuple(experiment.get(key) for key in by) for experiment in experiments})

    differing = [key for key in sorted(set().union(*experiments)) if kinds([key]) > 1]
    shown = [name for name in _NAMES if name in differing]
    shown += [key for key in differing if key in given or key in (_DEVICE, _SHARING)]
    for key in differing:
        if kinds([*shown, key]) > kinds(shown):
            shown.append(key)
    return shown


def _label(experiment: _Experiment, shown: Sequence[str]) -> str:
    parts = [
        experiment[key] if key in _NAMES else f"{_short(key)}={experiment[key]}" for key in shown if key in experiment
    ]
    return ", ".join(parts) or f"{experiment['algorithm']} on {experiment['task']}"


def _short(key: str) -> str:
    return key.removeprefix("training.").removeprefix("algo.").removeprefix("algo_params.")
