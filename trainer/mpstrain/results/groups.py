"""Sorts runs into groups that repeat one experiment with different seeds, and labels each by what sets it apart."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mpstrain.contract.config import keys
from mpstrain.contract.report.errors import InputError
from mpstrain.results import run_files
from mpstrain.results.run_files import RunConfig
from mpstrain.results.runs import Run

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
    def repeats_a_seed(self) -> bool:
        return len({str(run.seed) for run in self.averaged}) < len(self.averaged)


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


def _requested(config: RunConfig) -> _Experiment:
    experiment = {name: getattr(config, name) for name in _NAMES}
    for key, value in _with_defaults(config).items():
        # The keys of a user's task are stored as they were typed, and 1e-3 is the same as 0.001.
        meant = keys.parse_value(value) if key.startswith("env.") and isinstance(value, str) else value
        if key not in _INCIDENTAL:
            experiment[key] = keys.as_text(meant)
    return experiment | {_DEVICE: _kind(experiment.get(_DEVICE, "auto"))}


def _with_defaults(config: RunConfig) -> dict[str, object]:
    """A run of an older release has not recorded every key, which alone must not set it apart from a newer one."""
    try:
        checked = config.config()
        return checked.values() | (run_files.built_in_task_values(checked) or {}) | config.values
    except InputError:
        # A run with keys that this release does not know can still be compared by what it recorded.
        return config.values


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
