"""Ends a run whose main thread is stuck, as in a CUDA call that never returns."""

import threading
from collections.abc import Callable

from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.mps.watch import Watch
from mpstrain.runtime.processes import START_UP_S

# The main thread should be the one to notice and name a stuck collector, so it gets a head start.
_HEAD_START_S = 5.0
_AFTER_MPS_LOST_S = 60.0
_LOOK_S = 0.5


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
