"""A worker is a fresh child process that runs functions on request, and never outlives its parent.

The probe and the collector share it: the process whose CUDA context was checked is the one that collects.
It uses one socket and no named semaphore, so a kill leaves nothing behind.
"""

import contextlib
import gc
import importlib
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from mpstrain.contract.report.errors import MpstrainError
from mpstrain.host import console
from mpstrain.host.stop_signals import stop_signals

T = TypeVar("T")

_POLL_S = 0.2
_START_S = 120.0


class WorkerDied(Exception):
    """The process has ended. A negative exit code is the signal that killed it."""

    def __init__(self, exit_code: int) -> None:
        killed = exit_code < 0
        super().__init__(
            f"was killed by {signal.Signals(-exit_code).name}" if killed else f"exited with code {exit_code}"
        )
        self.exit_code = exit_code


class WorkerFailed(Exception):
    """The function raised an exception in the worker. The message is its traceback."""


class Worker:
    """Runs top-level functions in the order of their submission. It inherits `os.environ` as it is at its creation."""

    def __init__(self, pass_fds: tuple[int, ...] = (), output: int = 2) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                # The parent's stdout is for its results, and simulators like to print.
                stdout=output,
                stderr=output,
                pass_fds=(theirs.fileno(), *pass_fds),
                # A terminal's Ctrl-C goes to the parent alone, which then ends both in order.
                process_group=0,
            )
        self._connection = Connection(ours.detach())

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, function: Callable[..., T], *args: object, timeout: float) -> T:
        self.submit(function, *args)
        result: T = self.result(timeout)
        return result

    def submit(self, function: Callable[..., object], *args: object) -> None:
        # If the process is gone, `result` says how it ended.
        with contextlib.suppress(ConnectionError):
            self._connection.send((function, args))

    def result(self, timeout: float) -> Any:
        """Returns the oldest unread result.

        Raises TimeoutError, WorkerDied, WorkerFailed, or the MpstrainError that the function raised.
        """
        try:
            self._wait_for_answer(timeout)
            returned, value = self._connection.recv()
        except TimeoutError:
            raise
        except (EOFError, OSError):
            self.close()
            raise WorkerDied(self._process.returncode) from None
        if not returned:
            raise value
        return value

    def if_orphaned(self, function: Callable[[], object]) -> None:
        """Has the process call this, on a thread of its own, before it kills itself because its parent has gone."""
        self.call(_add_last_act, function, timeout=_START_S)

    def close(self, timeout: float = 10, before_kill: Callable[[int], object] | None = None) -> bool:
        """Lets the process finish its work and exit. Kills it after `timeout`, and then returns False.

        Processes that it has started end with it.
        """
        if self._connection.closed and self._process.returncode is not None:
            return True
        self._connection.close()
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            if before_kill:
                before_kill(self.pid)
            self._process.kill()
            self._process.wait()
            return False
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        return True

    def _wait_for_answer(self, timeout: float) -> None:
        # Counting short waits leaves out the time for which this process was suspended, as by Ctrl-Z.
        for _ in range(math.ceil(timeout / _POLL_S)):
            # A child of the worker may keep the socket open, so its end does not always show there.
            has_ended = self._process.returncode is not None
            if self._connection.poll(0 if has_ended else _POLL_S):
                return
            if has_ended:
                raise EOFError
            self._process.poll()
        raise TimeoutError(f"process {self.pid} gave no answer in {timeout:g} s")


def preload(module: str) -> None:
    """Lets a worker import a slow module while its parent does the same."""
    importlib.import_module(module)


_last_acts: list[Callable[[], object]] = []


def _add_last_act(function: Callable[[], object]) -> None:
    _last_acts.append(function)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_S)
    try:
        for function in _last_acts:
            function()
    finally:
        os.killpg(0, signal.SIGKILL)


def _leave_signals_to_the_parent() -> None:
    """A scheduler may signal every process of a job. A process that the task starts gets the usual behaviour back."""
    # Handlers, unlike SIG_IGN, are not passed on by exec.
    usual = {number: signal.signal(number, lambda *_: None) for number in stop_signals()}
    os.register_at_fork(after_in_child=lambda: [signal.signal(*entry) for entry in usual.items()])
    # This group is not the terminal's foreground, so with `stty tostop` a print would suspend it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)


def _serve(descriptor: int, parent: int) -> None:
    _leave_signals_to_the_parent()
    sys.stdout, sys.stderr = console.lossy(sys.stdout), console.lossy(sys.stderr)
    guard = threading.Thread(target=_exit_with, args=(parent,), daemon=True)
    guard.start()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send(_attempt(*connection.recv()))
    if os.getppid() != parent:
        # Leaving now would cut the last acts short, and spare the processes that this one has started.
        guard.join()
    # Python's last garbage collection takes seconds in a process that has loaded torch, and the parent is waiting.
    gc.freeze()


def _attempt(function: Callable[..., object], args: tuple[object, ...]) -> tuple[bool, object]:
    try:
        return True, function(*args)
    except MpstrainError as error:
        return False, error
    except Exception:
        return False, WorkerFailed(traceback.format_exc())


if __name__ == "__main__":
    # The module is imported under its real name, so that the parent can unpickle the errors defined here.
    from mpstrain.host import worker

    worker._serve(int(sys.argv[1]), int(sys.argv[2]))
