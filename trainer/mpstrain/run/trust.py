"""Remembers which tasks this user has trained, or fetched from their cluster. Only those are imported unasked.

A run directory may be anyone's, so the memory lies outside it: an empty file in the user's state folder, named by a
hash of the task's name, its working directory and its source.
"""

import contextlib
import hashlib
import json
import shlex
from pathlib import Path

import platformdirs

from mpstrain.api.errors import InputError, Reason
from mpstrain.config.config import Config, Inputs, WorkingDirectory
from mpstrain.config.registry import find_task
from mpstrain.run import migrations, records


def add(task: str, started_in: WorkingDirectory | None, inputs: Inputs | None = None) -> None:
    """The task is also trusted with no source, as it is in a member that has not started."""
    # A pod's home may be read-only, and there the command names the task anyway.
    with contextlib.suppress(OSError, InputError):
        for mark in {_mark(task, started_in, inputs), _mark(task, started_in, None)} if find_task(task).pattern else ():
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def has(task: str, started_in: WorkingDirectory | None, inputs: Inputs | None = None) -> bool:
    with contextlib.suppress(OSError):
        return _mark(task, started_in, inputs).exists()
    return False


def has_run(config: Config, directory: Path | None) -> bool:
    """`config` may be that of one of the directory's policies, which need not agree with the directory's own."""
    if has(config.task, config.started_in, config.inputs):
        return True
    own = records.config_if_sound(directory) if directory and config.inputs is None else None
    is_same = own and (own.task, own.started_in, own.inputs) == (config.task, config.started_in, None)
    return bool(is_same and directory and migrations.was_written_in_place(directory))


def refusal(task: str) -> InputError:
    return InputError(
        Reason.INVALID_TASK,
        f"this run's task is {task!r:.200}, and importing it runs code. You have not trained or fetched this run "
        f"here, so nothing was imported. If you have that code and trust it, add --task={shlex.quote(task):.200}.",
    )


def _mark(task: str, started_in: WorkingDirectory | None, inputs: Inputs | None) -> Path:
    source = {name: entry.model_dump() for name, entry in inputs.modules.items()} if inputs else {}
    text = json.dumps([task, started_in and started_in.model_dump(), source], sort_keys=True)
    return platformdirs.user_state_path("mpstrain") / "trusted" / hashlib.sha256(text.encode()).hexdigest()
