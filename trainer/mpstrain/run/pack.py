"""Lays a pack out in its directory: a record of its members, and a run directory for each.

A member that a previous attempt has finished stays finished, and its results untouched.
"""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from mpstrain.api.report import Progress, Record, Report, Summary, checkpoint_path
from mpstrain.config import keys
from mpstrain.config.config import absolute, with_paths
from mpstrain.config.members import MemberRequest
from mpstrain.config.request import Request
from mpstrain.run import layout, records

# These say where and how a member runs, or what it once started from, and may differ between its attempts.
_INCIDENTAL_KEYS = ("training.log_dir", "training.threads", "training.init_from", "training.init_weights_only")


class _Members(Record):
    """Lets `--resume` find the members, even those that never started."""

    schema_version: Literal[1] = 1
    members: list[MemberRequest]


def stored_requests(directory: Path) -> dict[str, Request] | None:
    """Returns the members that were last asked for here, or None if this is no pack's directory."""
    if not (directory / layout.MEMBERS).exists():
        return None
    stored = records.read(_Members, directory / layout.MEMBERS)
    return {member.name: member.request().given_in(layout.MEMBERS) for member in stored.members}


def store_requests(directory: Path, requests: Mapping[str, Request]) -> None:
    members = [MemberRequest.of(name, request) for name, request in requests.items()]
    records.write(_Members(members=members), directory / layout.MEMBERS)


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
    if (
        "algo.max_iterations" in request.overrides
        and request.check()["algo.max_iterations"] != summary.completed_iterations
    ):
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
