"""Off-policy robot training that proves CUDA MPS is in effect.

The names here are public, and so are `mpstrain.robots`, for legged robots and their tasks, and `mpstrain.env`, for any
other task. The rest is private.
"""

import importlib
from typing import TYPE_CHECKING

from mpstrain.api import VERSION

if TYPE_CHECKING:
    from mpstrain.interface import Error, load_policy, probe, train

__all__ = ["Error", "load_policy", "probe", "train"]
__version__ = VERSION


def __getattr__(name: str) -> object:
    # Every command imports this package before it can handle a signal, so the interface is loaded at its first use.
    if name in __all__:
        return getattr(importlib.import_module("mpstrain.interface"), name)
    raise AttributeError(f"module 'mpstrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
