"""Builds the environment that `--task` names. Each task is imported only when it is asked for."""

import os
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path

from mpstrain.config.config import WorkingDirectory
from mpstrain.config.registry import find_task
from mpstrain.config.resolve import TaskFacts
from mpstrain.env import Context, Environment
from mpstrain.tasks.checks import check_spec


def prepare(task: str, started_in: WorkingDirectory | None) -> TaskFacts:
    """Sets this process up to import the task as the run first did, and returns what the task says of itself."""
    entry = find_task(task)
    if entry.options:
        return TaskFacts(entry.defaults)
    # These folders go on the path as with `python -m`, but last, so that a stray file cannot hide a library.
    folders = [str(Path.cwd())]
    if started_in and started_in.exists():
        # Only the task knows which of its keys are relative paths, so it runs where it first ran.
        os.chdir(started_in.working_directory)
        folders = [*started_in.python_path, started_in.working_directory, *folders]
    sys.path.extend(folders)
    if not entry.needs_own_code:
        return TaskFacts()
    # This imports MuJoCo, which the other kinds of task may not need.
    from mpstrain.tasks import own

    return own.describe(task)


def build_environment(task: str, given: Mapping[str, object], context: Context) -> Environment:
    """Builds the task's environment. `given` holds the run's `env.*` keys."""
    entry = find_task(task)
    factory, options = pkgutil.resolve_name(entry.factory), entry.checked_options(given)
    environment: Environment = factory(context, **options.model_dump()) if options else factory(context, task, given)
    check_spec(task, environment.spec)
    return environment
