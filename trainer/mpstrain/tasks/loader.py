"""Builds the environment that `--task` names. Each task is imported only when it is asked for."""

import os
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path

from mpstrain.contract.config import keys
from mpstrain.contract.config.registry import find_task
from mpstrain.env import Context, Environment
from mpstrain.host.origin import Origin
from mpstrain.tasks import own
from mpstrain.tasks.checks import check_spec


def prepare(task: str, origin: Origin | None) -> dict[str, object]:
    """Sets this process up to import the task as the run first did, and returns the defaults of its `env.*` keys."""
    entry = find_task(task)
    if entry.options:
        return keys.flatten({"env": entry.options().model_dump(mode="json")})
    # These folders go on the path as with `python -m`, but last, so that a stray file cannot hide a library.
    folders = [str(Path.cwd())]
    if origin and origin.exists():
        # Only the task knows which of its keys are relative paths, so it runs where it first ran.
        os.chdir(origin.working_directory)
        folders = [*origin.python_path, origin.working_directory, *folders]
    sys.path.extend(folders)
    return own.defaults(task) if entry.needs_own_code else {}


def build_environment(task: str, given: Mapping[str, object], context: Context) -> Environment:
    """Builds the task's environment. `given` holds the run's `env.*` keys."""
    entry = find_task(task)
    arguments = (task, given) if entry.pattern else (entry.checked_options(given),)
    environment: Environment = pkgutil.resolve_name(entry.factory)(context, *arguments)
    check_spec(task, environment.spec)
    return environment
