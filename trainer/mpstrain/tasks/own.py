"""Builds a user's own task from its name, `module:factory`."""

import ast
import contextlib
import importlib
import inspect
import json
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from mpstrain.api.errors import InputError
from mpstrain.config import keys
from mpstrain.config.registry import find_task
from mpstrain.config.resolve import TaskFacts
from mpstrain.env import Context, Environment, EnvSpec
from mpstrain.robots.task import Task, fitted_defaults, has_mirror, options_model
from mpstrain.tasks.checks import refusal

Factory = Callable[..., object]


def build(context: Context, task: str, given: Mapping[str, object]) -> Environment:
    with _named_import_errors(task):
        factory = check_factory(task, given)
    environment = factory(context)
    if not isinstance(environment, Environment) or not isinstance(getattr(environment, "spec", None), EnvSpec):
        hint = ", or be that Task itself" if isinstance(environment, Task) else ""
        raise refusal(task, f"returned {environment!r:.80}. It must return an Environment that has a spec{hint}.")
    return environment


def describe(task: str) -> TaskFacts:
    with _named_import_errors(task):
        factory = _import_factory(task)
    if isinstance(factory, Task):
        defaults, theirs = keys.defaults_of(options_model(factory), "env"), find_task(factory.like).defaults
        chosen = [key for key, default in defaults.items() if default != theirs.get(key)]
        return TaskFacts(defaults, factory.like, has_mirror(factory), chosen=chosen)
    defaults, written_out = _plain_defaults(factory), _literal_parameters(factory)
    return TaskFacts(
        {f"env.{name}": value for name, value in defaults.items() if name in written_out},
        computed=[f"env.{name}" for name in defaults if name not in written_out],
    )


def defaults_from_model(task: str, stored_model: Path | None) -> dict[str, object]:
    """Returns the defaults that a robot's task takes from its model. One that cannot be read is refused later."""
    factory = _import_factory(task)
    with contextlib.suppress(InputError):
        if isinstance(factory, Task):
            return fitted_defaults(factory, str(stored_model) if stored_model else None)
    return {}


def check_factory(task: str, given: Mapping[str, object]) -> Callable[[Context], object]:
    """Imports `module:factory`, and binds these keys to it. A failed import is left to the caller."""
    factory = _import_factory(task)
    if isinstance(factory, Task):
        checked = keys.values_of(keys.build(options_model(factory), given, "env."), "env.")
        # What is not given is left to the task, which may take it from the robot's model.
        named = {key: checked[key] for key in checked if any(f"{key}.".startswith(f"{name}.") for name in given)}
        return partial(factory, **keys.nested(named, "env."))
    # Where the factory says that it takes text, a value such as 007 is a name and not a number.
    parameters = inspect.signature(factory).parameters.values()
    texts = [f"env.{p.name}" for p in parameters if p.annotation in (str, "str") or isinstance(p.default, str)]
    arguments = keys.keyword_arguments(given, texts)
    _check_keys(task, factory, arguments)
    # A default that has not changed is left to the factory, so that a tuple or an enum keeps its type.
    for name, default in _plain_defaults(factory).items():
        if name in arguments and json.dumps(arguments[name]) == json.dumps(default):
            del arguments[name]
    return partial(factory, **arguments)


@contextlib.contextmanager
def _named_import_errors(task: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise refusal(task, f"needs the module {error.name}. Install it, or put its folder on PYTHONPATH.") from None
    except SyntaxError as error:
        raise refusal(task, f"has a syntax error in {error.filename}, line {error.lineno}: {error.msg}.") from None


def _import_factory(task: str) -> Factory:
    module_name, _, name = task.partition(":")
    factory: Factory | None = getattr(importlib.import_module(module_name), name, None)
    if not callable(factory):
        raise refusal(task, f"names no function or class: {module_name} has no callable {name}.")
    return factory


def _plain_defaults(factory: Factory) -> dict[str, object]:
    found = {}
    for parameter in list(inspect.signature(factory).parameters.values())[1:]:
        if parameter.kind != parameter.POSITIONAL_ONLY and not isinstance(parameter.default, Mapping):
            with contextlib.suppress(TypeError, ValueError):
                found[parameter.name] = json.loads(json.dumps(parameter.default, allow_nan=False))
    return found


def _literal_parameters(factory: Factory) -> set[str]:
    """Returns the parameters whose defaults stand in the source as plain values. Any other may be a secret."""
    function = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    try:
        arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError, AttributeError):
        return set()
    positional = zip(reversed(arguments.args), reversed(arguments.defaults), strict=False)
    return {
        parameter.arg
        for parameter, default in (*positional, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))
        if default and not any(isinstance(node, ast.Name) for node in ast.walk(default))
    }


def _check_keys(task: str, factory: Factory, arguments: Mapping[str, object]) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(None, **arguments)
    except TypeError as error:
        known = list(signature.parameters)[1:]
        if unknown := [name for name in arguments if name not in known]:
            raise keys.invalid(keys.unknown_key(f"env.{unknown[0]}", [f"env.{n}" for n in known])) from None
        raise refusal(task, f"is called as factory(context, **the env.* keys), which fails: {error}.") from None
