"""Finds state that a CUDA graph would freeze.

A replay runs no Python. A counter in a Python number would stand still, and an attribute that is given a new tensor
at each step would keep its first. Training would go on, and learn from nonsense.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from torch import Tensor

# This is deep enough for a task's own helpers and their lists, and goes no deeper into its simulator.
_DEPTH = 3
_VALUES = (bool, int, float, str, bytes, np.generic)


def changed_on_the_host(owner: object, step: Callable[[], object]) -> list[str]:
    """Calls `step`, and returns the names of the owner's attributes that it changed outside the GPU's memory."""
    before = dict(_attributes(owner, "self", _DEPTH))
    step()
    after = dict(_attributes(owner, "self", _DEPTH))
    return [name for name in before | after if not _is_same(before.get(name), after.get(name))]


def _attributes(value: object, name: str, depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(value, np.ndarray):
        yield name, value.tobytes()
    elif isinstance(value, np.random.Generator):
        yield name, str(value.bit_generator.state)
    elif isinstance(value, Tensor):
        yield name, value
        if value.is_cpu:
            yield f"{name}'s values", value._version
    elif depth and (parts := list(_parts(value))):
        for suffix, part in parts:
            yield from _attributes(part, name + suffix, depth - 1)
    else:
        yield name, value


def _parts(value: object) -> Iterable[tuple[str, object]]:
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return ((f"[{index}]", part) for index, part in enumerate(value))
    return ((f".{key}", part) for key, part in getattr(value, "__dict__", {}).items())


def _is_same(old: object, new: object) -> bool:
    return old is new or (isinstance(old, _VALUES) and isinstance(new, _VALUES) and bool(old == new))
