"""Builds the environment that `--task` names. Each task is imported only when it is asked for."""

import os
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mpstrain.config.config import Inputs, WorkingDirectory
from mpstrain.config.registry import find_task, imported_module
from mpstrain.config.resolve import TaskFacts
from mpstrain.config.task_options import MODEL_COPY
from mpstrain.env import Context, Environment
from mpstrain.tasks.checks import check_spec
from mpstrain.tasks.inputs import InputStore, StoredInputs


class LoadedTask:
    """Is a task as a run holds it. Making one sets this process up for the task, and imports it."""

    def __init__(self, name: str, stored: StoredInputs | None = None) -> None:
        stored = stored or StoredInputs(WorkingDirectory.here(name))
        self._name, self._store = name, InputStore(stored)
        entry, started_in = find_task(name), stored.started_in
        self.facts = TaskFacts(entry.defaults)
        if entry.options:
            return
        if module := imported_module(name):
            # These folders go on the path as with `python -m`, but last, so that a stray file cannot hide a library.
            sys.path.extend([*started_in.python_path, started_in.working_directory, str(Path.cwd())])
        # Only the task knows which of its keys are relative paths, so it runs where it first ran.
        os.chdir(started_in.working_directory)
        self._store.take_over_imports(module.partition(".")[0] if module and entry.needs_own_code else None)
        if entry.needs_own_code:
            # This imports MuJoCo, which the other kinds of task may not need.
            from mpstrain.tasks import own

            with self._store.watching():
                facts = own.describe(name)
            copy = stored.folder / MODEL_COPY if stored.folder and stored.recorded else None
            fitted = own.defaults_from_model(name, copy if copy and copy.is_file() else None)
            modules = {name: found.sha256 for name, found in self._store.modules().items()}
            self.facts = replace(facts, defaults={**facts.defaults, **fitted}, modules=modules)

    def build(self, given: Mapping[str, object], context: Context) -> Environment:
        with self._store.watching():
            return build_environment(self._name, given, replace(context, _keep=self._store.keep))

    def inputs(self, given: Mapping[str, object]) -> tuple[Inputs, dict[str, bytes]]:
        """Returns the record of what `build` has read, and the copies. Raises InputError if any has changed."""
        return self._store.record(given)


def build_environment(task: str, given: Mapping[str, object], context: Context) -> Environment:
    """Builds the task's environment. `given` holds the run's `env.*` keys."""
    entry = find_task(task)
    factory, options = pkgutil.resolve_name(entry.factory), entry.checked_options(given)
    environment: Environment = factory(context, **options.model_dump()) if options else factory(context, task, given)
    check_spec(task, environment.spec)
    return environment
