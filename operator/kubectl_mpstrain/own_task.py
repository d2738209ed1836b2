"""Checks a user's own task on this machine, so that a mistake in it shows before the run waits for a GPU."""

import contextlib
import logging
import sys
from pathlib import Path

from kubectl_mpstrain.client import Object
from mpstrain.contract.config.keys import invalid
from mpstrain.contract.config.registry import find_task
from mpstrain.contract.resource.checks import checked_config
from mpstrain.contract.resource.spec import parse_resource

log = logging.getLogger("mpstrain.kubectl")


def check_own_task(resources: list[Object], folder: Path, files: dict[str, Path]) -> None:
    """Raises InputError if a task's module is not among `files`, or its factory refuses the `env.*` keys."""
    for spec in (spec for resource in resources for spec in parse_resource(resource).spec.trainers().values()):
        config = checked_config(spec.request(), own_image=bool(spec.pod.image))
        if config is None or not find_task(config.task).needs_own_code:
            continue
        module = config.task.partition(":")[0].replace(".", "/")
        if not {f"{module}.py", f"{module}/__init__.py"} & files.keys():
            raise invalid(
                f"--code {folder} ships no {module}.py, which {config.task} needs. Is it ignored, or in src/?"
            )
        # This imports torch, which takes seconds and which no other command of the plugin needs.
        from mpstrain.tasks.own import check_factory

        sys.path.insert(0, str(folder))
        try:
            with contextlib.redirect_stdout(sys.stderr):
                check_factory(config.task, config.env)
        except SyntaxError as error:
            raise invalid(f"{error.filename}, line {error.lineno}: {error.msg}.") from None
        except (ImportError, OSError, RuntimeError) as error:
            log.warning("the env.* keys stay unchecked, because the task cannot be imported here: %s", error)
            return
