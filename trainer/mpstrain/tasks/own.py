"""Builds a user's own task from its name, `module:factory`."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from mpstrain.contract.config import keys
from mpstrain.env import Context, Environment, EnvSpec
from mpstrain.tasks.checks import check_spec, refusal


def build(context: Context, task: str, given: Mapping[str, object]) -> Environment:
    # The working directory goes on the path as with `python -m`, but last, so that a stray file cannot hide a library.
    sys.path.append(str(Path.cwd()))
    try:
        factory = check_factory(task, given)
    except ModuleNotFoundError as error:
        raise refusal(task, f"needs the module {error.name}. Install it, or put its folder on PYTHONPATH.") from None
    environment = factory(context)
    if not isinstance(environment, Environment) or not isinstance(getattr(environment, "spec", None), EnvSpec):
        raise refusal(task, f"returned {environment!r:.80}. It must return an Environment that has a spec.")
    check_spec(task, environment.spec)
    return environment


def check_factory(task: str, given: Mapping[str, object]) -> Callable[[Context], object]:
    """Imports `module:factory`, and binds these keys to it. A failed import is left to the caller."""
    module_name, _, name = task.partition(":")
    factory: Callable[..., object] | None = getattr(importlib.import_module(module_name), name, None)
    if not callable(factory):
        raise refusal(task, f"names no function or class: {module_name} has no callable {name}.")
    # Where the factory says that it takes text, a value such as 007 is a name and not a number.
    parameters = inspect.signature(factory).parameters.values()
    texts = [f"env.{p.name}" for p in parameters if p.annotation in (str, "str") or isinstance(p.default, str)]
    arguments = keys.keyword_arguments(given, texts)
    _check_keys(task, factory, arguments)
    return partial(factory, **arguments)


def _check_keys(task: str, factory: Callable[..., object], arguments: Mapping[str, object]) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(None, **arguments)
    except TypeError as error:
        known = list(signature.parameters)[1:]
        if unknown := [name for name in arguments if name not in known]:
            raise keys.invalid(keys.unknown_key(f"env.{unknown[0]}", [f"env.{n}" for n in known])) from None
        raise refusal(task, f"is called as factory(context, **the env.* keys), which fails: {error}.") from None
