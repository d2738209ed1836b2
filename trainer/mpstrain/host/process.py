"""Starts our child processes, and talks to them. Every message is a typed call of a method at the other end.

A `Worker` is a child that runs functions on request, and never outlives its parent. The probe and the collector share
one: the process whose CUDA context was checked is the one that collects. A link is one socket, with no named semaphore,
so a kill leaves nothing behind.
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
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from mpstrain.api.errors import MpstrainError
from mpstrain.host import console

Parameters = ParamSpec("Parameters")
Peer = TypeVar("Peer")
Result = TypeVar("Result")

# Importing torch from a cold network disk, or compiling a simulator's kernels, takes minutes.
START_UP_S = 1800.0
_POLL_S = 0.2


def stop_signals() -> list[signal.Signals]:
    """Batch schedulers send SIGUSR1 or SIGUSR2 before they end a job. Under `nohup`, a hang-up stays ignored."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, *hang_up]


class Link(Generic[Peer]):
    """Is one end of the socket between two processes. `Peer` is the class of the object at the other end."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.connection = Connection(descriptor)

    def send(
        self, method: Callable[Concatenate[Peer, Parameters], None], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> bool:
        """Returns False if the peer is gone, which `receive` would find out too."""
        try:
            self.connection.send((method, args, kwargs))
        except ConnectionError:
            return False
        return True

    def receive(self, own: object) -> None:
        """Waits for one message, and makes its call on `own`. Raises EOFError or OSError once the peer is gone."""
        method, args, kwargs = self.connection.recv()
        method(own, *args, **kwargs)


def start_module(
    words: Sequence[str], pass_fds: Sequence[int] = (), **options: Any
) -> tuple["subprocess.Popen[Any]", Link[Any]]:
    """Runs `python -m` with these words, and then with the descriptor of the child's end of a new link."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", *words, str(theirs.fileno())]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=(theirs.fileno(), *pass_fds), **options)
    return process, Link(ours.detach())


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


class WorkerStuck(TimeoutError):
    """The process is alive, and has not answered in time."""


class Pending(Generic[Result]):
    """Stands for the result of a call that a worker has been sent."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self.answer: tuple[Any, Exception | None] | None = None

    def result(self, timeout: float | None = None) -> Result:
        """Raises WorkerStuck, WorkerDied, WorkerFailed, or the MpstrainError that the function raised."""
        while self.answer is None:
            self._worker.receive(timeout or self._worker.timeout)
        value: Result
        value, error = self.answer
        if error:
            raise error
        return value


class Worker:
    """Runs top-level functions in the order of their submission. It inherits `os.environ` as it is at its creation."""

    def __init__(self, pass_fds: tuple[int, ...] = (), output: int = 2) -> None:
        self.timeout = START_UP_S
        self._unanswered: deque[Pending[Any]] = deque()
        self._link: Link[_Server]
        self._process, self._link = start_module(
            (__name__, str(os.getpid())),
            pass_fds,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            # The parent's stdout is for its results, and simulators like to print.
            stdout=output,
            stderr=output,
            # A terminal's Ctrl-C goes to the parent alone, which then ends both in order.
            process_group=0,
        )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def idle(self) -> bool:
        return not self._unanswered

    def submit(
        self, function: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Pending[Result]:
        pending = Pending[Result](self)
        self._unanswered.append(pending)
        self._link.send(_Server.run, function, args, kwargs)
        return pending

    def receive(self, timeout: float) -> None:
        """Takes in the answer to the oldest call that has none."""
        try:
            self._wait_for_answer(timeout)
            self._link.receive(self)
        except WorkerStuck:
            raise
        except (EOFError, OSError):
            self.close()
            raise WorkerDied(self._process.returncode) from None

    def take_answer(self, value: object, error: Exception | None) -> None:
        self._unanswered.popleft().answer = value, error

    def if_orphaned(self, function: Callable[[], object]) -> None:
        """Has the process call this, on a thread of its own, before it kills itself because its parent has gone."""
        self.submit(_add_last_act, function).result()

    def close(self, timeout: float = 10, before_kill: Callable[[int], object] | None = None) -> bool:
        """Lets the process finish its work and exit. Kills it after `timeout`, and then returns False.

        Processes that it has started end with it.
        """
        if self._link.connection.closed and self._process.returncode is not None:
            return True
        self._link.connection.close()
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
            if self._link.connection.poll(0 if has_ended else _POLL_S):
                return
            if has_ended:
                raise EOFError
            self._process.poll()
        raise WorkerStuck(f"process {self.pid} gave no answer in {timeout:g} s")


class Remote(Generic[Peer]):
    """Stands for the one object that a worker keeps. It is there once `made` has its result."""

    def __init__(self, worker: Worker, make: Callable[[], Peer]) -> None:
        self.worker, self.made = worker, worker.submit(_keep, make)

    def submit(
        self,
        method: Callable[Concatenate[Peer, Parameters], Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Pending[Result]:
        """Has the worker call a method, as in `submit(Collector.evaluate, checkpoint)`."""
        return self.worker.submit(_call_kept, method, args, kwargs)


# The rest runs in the worker.

_kept: list[object] = []
_last_acts: list[Callable[[], object]] = []


class _Server:
    def __init__(self, descriptor: int) -> None:
        self.link = Link[Worker](descriptor)

    def run(self, function: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]) -> None:
        value = None
        error: Exception | None = None
        try:
            value = function(*args, **kwargs)
        except MpstrainError as named:
            error = named
        except Exception:
            error = WorkerFailed(traceback.format_exc())
        if not self.link.send(Worker.take_answer, value, error):
            # The calls that are still queued would be work for nobody.
            raise EOFError


def preload(module: str) -> None:
    """Lets a worker import a slow module while its parent does the same."""
    importlib.import_module(module)


def _keep(make: Callable[[], object]) -> None:
    _kept[:] = [make()]


def _call_kept(method: Callable[..., Result], args: Sequence[object], kwargs: dict[str, object]) -> Result:
    return method(_kept[0], *args, **kwargs)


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


def _serve(parent: int, descriptor: int) -> None:
    _leave_signals_to_the_parent()
    sys.stdout, sys.stderr = console.lossy(sys.stdout), console.lossy(sys.stderr)
    guard = threading.Thread(target=_exit_with, args=(parent,), daemon=True)
    guard.start()
    server = _Server(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            server.link.receive(server)
    if os.getppid() != parent:
        # Leaving now would cut the last acts short, and spare the processes that this one has started.
        guard.join()
    # Python's last garbage collection takes seconds in a process that has loaded torch, and the parent is waiting.
    gc.freeze()


if __name__ == "__main__":
    # The module is imported under its real name, so that the parent can unpickle what is defined here.
    from mpstrain.host import process

    process._serve(int(sys.argv[1]), int(sys.argv[2]))
