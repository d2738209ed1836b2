"""Ends an attempt early: at an iteration's end when a signal asks for that, and by force when it is stuck."""

import signal
import threading
import time
from collections.abc import Callable

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.host.process import START_UP_S, stop_signals
from mpstrain.mps.watch import Watch

# A wrapper may pass on a Ctrl-C that the terminal has sent to us too.
_ECHO_S = 1.0

# The main thread should be the one to notice and name a stuck collector, so it gets a head start.
_HEAD_START_S = 5.0
_AFTER_MPS_LOST_S = 60.0
_LOOK_S = 0.5


class Interrupted(BaseException):
    """A signal ends the run at once. Nothing since the last checkpoint is kept."""


class StopRequest:
    def __init__(self) -> None:
        self.signal: int | None = None
        # This is set while there is work to lose. Before and after, a signal interrupts at once.
        self.deferred = False
        self.has_interrupted = False
        self._time = 0.0

    def install(self) -> None:
        for number in stop_signals():
            signal.signal(number, self._receive)

    def _receive(self, number: int, _: object) -> None:
        if self.signal is None:
            self.signal, self._time = number, time.monotonic()
            at_once = not self.deferred
        else:
            at_once = number == signal.SIGINT and time.monotonic() - self._time > _ECHO_S
        if at_once:
            self.has_interrupted = True
            raise Interrupted


class Watchdog:
    def __init__(self, watch: Watch, abandon: Callable[[MpstrainError], None]) -> None:
        self._watch, self._abandon = watch, abandon
        self._stopped = threading.Event()
        self.allow(START_UP_S)

    def start(self) -> None:
        threading.Thread(target=self._guard, name="watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def allow(self, seconds: float) -> None:
        """Gives the main thread this long, from now, until it must call again."""
        self._waited_s, self._allowed_s = 0.0, seconds

    def _guard(self) -> None:
        while not self._stopped.wait(_LOOK_S):
            # Counting the looks leaves out the time for which the process was suspended, as by Ctrl-Z.
            self._waited_s += _LOOK_S
            seconds = self._allowed_s
            if self._watch.lost:
                seconds = min(seconds, _AFTER_MPS_LOST_S)
            if self._waited_s > seconds + _HEAD_START_S:
                message = f"the learner made no progress in {seconds:g} s. If it is that slow, raise "
                self._abandon(MpstrainError(Reason.STALL_DEADLINE, f"{message}training.stall_timeout_s."))
