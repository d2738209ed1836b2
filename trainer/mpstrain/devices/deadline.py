"""Puts a deadline on calls into a driver library.

Such a call cannot be interrupted, and hangs when the driver or an MPS daemon does.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def within(seconds: float, function: Callable[[], T]) -> T:
    """Returns the result of `function`, or raises TimeoutError. A call that hangs is left behind in a daemon thread."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome.result(seconds)
