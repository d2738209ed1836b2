"""Decides from where a task takes its model, its clips and its source, when it is trained or played."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from mpstrain.config.config import Config, Inputs, WorkingDirectory
from mpstrain.config.registry import imported_module
from mpstrain.config.task_options import CLIPS_COPY, COPY_OF_KEY
from mpstrain.run import layout, records, trust
from mpstrain.run.pack import Membership
from mpstrain.tasks.inputs import StoredInputs


def for_training(task: str, directory: Path | None, stored: Config | None, pack: Membership | None) -> StoredInputs:
    """A run is tied to its files by its first checkpoint. Before that, a member takes those of one that has one."""
    if stored and stored.task == task and directory and layout.checkpoints(directory):
        return _of_run(stored, directory)
    if pack is None:
        return StoredInputs(_of_run(stored, directory).started_in if stored else WorkingDirectory.here(task))
    for other in pack.others:
        theirs = records.config_if_sound(other) if layout.checkpoints(other) else None
        if theirs and theirs.task == task and theirs.started_in == pack.started_in:
            return replace(_of_run(theirs, other), started_in=pack.started_in, has_same_keys=False)
    return StoredInputs(pack.started_in)


def for_playing(run: Config, directory: Path | None, changed: Collection[str], *, is_named: bool) -> StoredInputs:
    """A task that the user has named is played as it is here. `changed` are the keys that the user has set."""
    if imported_module(run.task) and not is_named and not trust.has_run(run, directory):
        raise trust.refusal(run.task)
    stored, inputs = _of_run(run, directory), run.inputs or Inputs()
    if is_named:
        inputs = Inputs(copies={name: entry for name, entry in inputs.copies.items() if name == CLIPS_COPY})
    replaced = {COPY_OF_KEY.get(key) for key in changed}
    copies = {name: entry for name, entry in inputs.copies.items() if name not in replaced}
    # Only a factory knows whether a key of its own names a file.
    has_same_keys = not changed or COPY_OF_KEY.keys() & run.values.keys()
    return replace(stored, recorded=inputs.model_copy(update={"copies": copies}), has_same_keys=bool(has_same_keys))


def _of_run(run: Config, directory: Path | None) -> StoredInputs:
    """A run keeps its first working directory for as long as that exists, unless a stranger may have chosen it."""
    is_trusted, first = trust.has_run(run, directory), run.started_in
    keeps_first = is_trusted or not imported_module(run.task)
    started_in = first if first and first.exists() and keeps_first else WorkingDirectory.here(run.task)
    return StoredInputs(started_in, run.inputs, directory and directory.absolute() / layout.INPUTS, is_trusted)
