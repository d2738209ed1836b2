"""Finds the members that an earlier attempt has finished, so that they stay finished and their results untouched."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from mpstrain.contract.config import keys
from mpstrain.contract.config.settings import TrainConfig, TrainRequest
from mpstrain.contract.report.records import Progress, Report, Summary, checkpoint_path
from mpstrain.results import run_files
from mpstrain.results.run_files import RunConfig

# These say where and how a member runs, or what it once started from, and may differ between its attempts.
_INCIDENTAL_KEYS = ("training.log_dir", "training.threads", "training.init_from", "training.init_weights_only")


def report_if_finished(request: TrainRequest, directory: Path) -> Report | None:
    """Returns the stored outcome if the directory holds this very request, completed. All else is for its trainer."""
    summary, stored = _completed(directory), run_files.read_if_sound(RunConfig, directory / run_files.CONFIG)
    if not (summary and stored) or request.simulator not in (None, stored.simulator):
        return None
    if _asked_for(replace(request, algorithm=request.algorithm or stored.algorithm)) != _asked_for(stored.request()):
        return None
    manifest, done = summary.runtime_manifest, summary.completed_iterations
    return Report(
        kind="report",
        version=1,
        state="completed",
        progress=Progress(
            iteration=done, total=done, env_steps=summary.total_env_steps, mean_return=summary.final_mean_reward
        ),
        cuda_process_sharing=manifest.cuda_process_sharing,
        replay_ingress=manifest.replay_ingress,
        shutdown=manifest.shutdown,
        last_checkpoint=checkpoint_path(done),
        policy_sha256=summary.policy_sha256,
        evaluation=summary.evaluation,
    )


def adopt_if_finished(config: TrainConfig, given_iterations: bool, directory: Path) -> None:
    """Copies a finished member of the pack that this one goes on from, unless it is asked to train further."""
    training = config.training
    if directory.exists() or not training.init_from or training.init_weights_only:
        return
    source = Path(training.init_from).expanduser()
    summary = _completed(source)
    if not (summary and source.name == directory.name and (source.parent / run_files.MEMBERS).exists()):
        return
    if given_iterations and config.algo.max_iterations != summary.completed_iterations:
        return
    partial = directory.with_name(f".{directory.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    same_disk = source.stat().st_dev == directory.parent.stat().st_dev

    def copy(old: str, new: str) -> None:
        # A replay is large, and is never changed in place.
        (os.link if same_disk and Path(old).name == run_files.REPLAY else shutil.copyfile)(old, new)

    shutil.copytree(source, partial, symlinks=True, copy_function=copy)
    partial.rename(directory)


def _completed(directory: Path) -> Summary | None:
    summary = run_files.read_if_sound(Summary, directory / run_files.SUMMARY)
    return summary if summary and summary.status == "completed" and run_files.checkpoints(directory) else None


def _asked_for(request: TrainRequest) -> tuple[object, ...]:
    config = request.config()
    values = config.values() | (run_files.built_in_task_values(config) or {})
    given = {key: keys.parse_value(keys.as_text(values.get(key))) for key in request.overrides}
    return config.task, config.algorithm, {key: value for key, value in given.items() if key not in _INCIDENTAL_KEYS}
