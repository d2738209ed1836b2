"""Builds the environment that `--task` names. Each task is imported only when it is asked for."""

import pkgutil
from collections.abc import Mapping

from mpstrain.contract.config.registry import find_task
from mpstrain.env import Context, Environment


def build_environment(task: str, given: Mapping[str, object], context: Context) -> Environment:
    """Builds the task's environment. `given` holds the run's `env.*` keys."""
    entry = find_task(task)
    arguments = (task, given) if entry.pattern else (entry.checked_options(given),)
    environment: Environment = pkgutil.resolve_name(entry.factory)(context, *arguments)
    return environment
