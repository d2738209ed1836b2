"""Turns a signal to stop into a request that the loop can honour at an iteration's end."""

import signal
import time

from mpstrain.host.stop_signals import stop_signals

# A wrapper may pass on a Ctrl-C that the terminal has sent to us too.
_ECHO_S = 1.0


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
