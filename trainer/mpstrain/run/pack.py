"""Lays a pack out in its directory: a record of its members, and a run directory for each.

A member that a previous attempt has finished stays finished, and its results untouched.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from mpstrain.api.report import Progress, Record, Report, Summary, checkpoint_path
from mpstrain.config import keys
from mpstrain.config.config import WorkingDirectory, absolute, with_paths
from mpstrain.config.members import MemberRequest
from mpstrain.config.registry import find_task, imported_module
from mpstrain.config.request import Request
from mpstrain.run import layout, records, trust

# These say where and how a member runs, or what it once started from, and may differ between its attempts.
_INCIDENTAL_KEYS = ("training.log_dir", "training.threads", "training.init_from", "training.init_weights_only")


class StoredPack(Record):
    """Lets `--resume` find the members, even those that never started."""

    schema_version: Literal[1] = 1
    members: list[MemberRequest]
    origin: WorkingDirectory | None = None
    # This is the value of `--gpus`.
    gpus: str | None = None

    def requests(self) -> dict[str, Request]:
        return {member.name: member.request().given_in(layout.MEMBERS) for member in self.members}


class Membership(NamedTuple):
    """Tells a member what it has in common with the others."""

    started_in: WorkingDirectory
    others: Sequence[Path]


def read(directory: Path) -> StoredPack | None:
    """Returns the members that were asked for here, or None if this is no pack's directory."""
    return records.read(StoredPack, directory / layout.MEMBERS) if (directory / layout.MEMBERS).exists() else None


def write(directory: Path, requests: Mapping[str, Request], started_in: WorkingDirectory, gpus: str | None) -> None:
    members = [MemberRequest.of(name, request) for name, request in requests.items()]
    records.write(StoredPack(members=members, origin=started_in, gpus=gpus), directory / layout.MEMBERS)
    for task in {request.task for request in requests.values()}:
        trust.add(task, started_in)


def trusted_origin(directory: Path, stored: StoredPack) -> WorkingDirectory | None:
    """Returns where the pack was started, unless it imports code and may be a stranger's."""
    configs = {own: records.config_if_sound(own) for own in (directory / member.name for member in stored.members)}
    ours = [config for own, config in configs.items() if config and trust.has_run(config, own)]
    origin = stored.origin or next((config.started_in for config in ours), None) or WorkingDirectory.here()
    trained = {config.task for config in ours if config.started_in == origin}
    tasks = {member.task for member in stored.members if imported_module(member.task)}
    return origin if all(task in trained or trust.has(task, origin) for task in tasks) else None


def with_absolute_paths(request: Request) -> Request:
    """Returns the request as it is stored, so that it means the same from any working directory."""
    values = with_paths(request.task, request.check(), absolute)
    if source := values["training.init_from"]:
        values["training.init_from"] = absolute(source)
    paths = request.overrides.keys() & {*find_task(request.task).file_keys, "training.init_from"}
    return request.with_keys({key: values[key] for key in paths})


def refuse_a_single_runs(directory: Path) -> None:
    if (directory / layout.CONFIG).exists():
        raise keys.invalid(f"{directory} holds a run that has no members. Choose another training.log_dir.")


def report_if_finished(request: Request, directory: Path) -> Report | None:
    """Returns the stored outcome if the directory holds this very request, completed. All else is for its trainer."""
    summary, stored = _completed(directory), records.config_if_sound(directory)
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
        measures=summary.task_measures or None,
        warnings=list(summary.warnings) or None,
    )


def adopt_if_finished(request: Request, directory: Path) -> None:
    """Copies a finished member of the pack that this one goes on from, unless it is asked to train further."""
    training = request.training
    if directory.exists() or not training.init_from or training.init_weights_only:
        return
    source = Path(training.init_from).expanduser()
    summary = _completed(source)
    if not (summary and source.name == directory.name and (source.parent / layout.MEMBERS).exists()):
        return
    stored, values = records.config_if_sound(source), request.check()
    limits = request.overrides.keys() & {"algo.max_iterations", "training.max_minutes"}
    if not stored or any(values[key] != stored.values.get(key) for key in limits):
        return
    partial = directory.with_name(f".{directory.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    same_disk = source.stat().st_dev == directory.parent.stat().st_dev

    def copy(old: str, new: str) -> None:
        # A replay is large, and is never changed in place.
        (os.link if same_disk and Path(old).name == layout.REPLAY else shutil.copyfile)(old, new)

    shutil.copytree(source, partial, symlinks=True, copy_function=copy)
    partial.rename(directory)


def _completed(directory: Path) -> Summary | None:
    summary = records.summary_if_sound(directory)
    return summary if summary and summary.status == "completed" and layout.checkpoints(directory) else None


def _asked_for(request: Request) -> tuple[object, ...]:
    values = with_paths(request.task, request.check(), absolute)
    compared = request.overrides.keys() - _INCIDENTAL_KEYS
    given = {key: keys.parse_value(keys.as_text(values.get(key))) for key in compared}
    return request.task, request.likely_algorithm(), given
