"""Applies a run's `env.*` keys to one of mjlab's configs, which is a tree of dataclasses, dicts and tuples.

The keys are those of mjlab's own command line: `--env.commands.motion.motion-file F` is written here as
`env.commands.motion.motion_file=F`.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mpstrain.config import keys
from mpstrain.config.keys import invalid

_SET_BY_THE_TRAINER = {
    "env.scene.num_envs": "Set algo.num_envs instead.",
    "env.seed": "Set algo.seed instead.",
    "env.auto_reset": "It must stay false, because replay needs the last observation of each episode.",
}


def with_keys(config: Any, given: Mapping[str, object], other_keys: Sequence[str] = ()) -> Any:
    """Returns `config` with these keys set. `other_keys` are suggested for a misspelt one too. Raises InputError."""
    # Sorting sets a whole list before one of its items.
    for key, value in sorted(given.items()):
        if key in _SET_BY_THE_TRAINER:
            raise invalid(f"{key} is set by the trainer. {_SET_BY_THE_TRAINER[key]}")
        config = _with_key(config, key, value, depth=1, other_keys=other_keys)
    return config


def _with_key(node: Any, key: str, given: object, depth: int, other_keys: Sequence[str] = ()) -> Any:
    """Returns a changed copy of `node`. mjlab shares terms between groups, so a change in place would reach both."""
    parts = key.split(".")
    parent, name, children = ".".join(parts[:depth]), parts[depth], _children(node)
    if not children:
        raise invalid(f"unknown key {key}: {parent} is {node!r:.80}, which has no parts.")
    if name not in children:
        known = [*other_keys, *(f"{parent}.{child}" for child in children)]
        raise invalid(keys.unknown_key(f"{parent}.{name}", known))
    if depth + 1 < len(parts):
        child = _with_key(children[name], key, given, depth + 1)
    else:
        child = _read(key, given, children[name], _declared_type(node, name))

    if isinstance(node, Mapping):
        return {**node, name: child}
    if isinstance(node, tuple | list):
        return type(node)((children | {name: child}).values())
    try:
        return dataclasses.replace(node, **{name: child})
    except (AssertionError, TypeError, ValueError) as error:
        raise invalid(f"{key} cannot be {keys.as_text(given):.80}. mjlab says: {error}") from None


def _children(node: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node) if field.init}
    if isinstance(node, Mapping):
        return {name: child for name, child in node.items() if isinstance(name, str)}
    if isinstance(node, tuple | list):
        return {str(index): child for index, child in enumerate(node)}
    return {}


def _declared_type(node: Any, name: str) -> str | None:
    """Returns a field's type as text, which is all that some configs hold of it. An entry of a dict has none."""
    if not dataclasses.is_dataclass(node):
        return None
    declared = next(field.type for field in dataclasses.fields(node) if field.name == name)
    return declared.__name__ if isinstance(declared, type) else str(declared)


def _read(key: str, given: object, present: object, declared: str | None) -> object:
    """Returns what `given` means for a field that now holds `present`."""
    value = keys.parse_value(given) if isinstance(given, str) else given
    # mjlab skips a term whose entry in a dict is None.
    may_be_null = "None" in declared if declared else dataclasses.is_dataclass(present)
    if value is None and may_be_null:
        return None
    if isinstance(present, str):
        # A file called 007 is a name, and stays as it was typed.
        return keys.as_text(given)
    if isinstance(present, bool):
        fits, needed = isinstance(value, bool), "true or false"
    elif declared == "int":
        fits, needed = type(value) is int, "a whole number"
    elif _is_number(present) or (isinstance(present, Mapping) and _are_numbers(present.values())):
        # A dict of numbers has one for each pattern of joint names, and an action's scale may be one for them all.
        fits, needed = _is_number(value), "a number"
    elif isinstance(present, tuple | list):
        fits = isinstance(value, list) and (_are_numbers(value) or not _are_numbers(present))
        needed = f"a list like {list(present)!r:.80}"
    elif present is None:
        fits, needed = True, "anything"
    else:
        inside = ", ".join(_children(present))
        fits, needed = False, f"keys of its own, which are {inside}" if inside else "a value that only Python can give"
    if not fits:
        raise invalid(f"{key} cannot be {keys.as_text(given):.80}: it takes {needed}.")
    return tuple(value) if isinstance(value, list) and not isinstance(present, list) else value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _are_numbers(values: Collection[object]) -> bool:
    return bool(values) and all(map(_is_number, values))
