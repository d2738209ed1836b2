"""An event loop whose clock jumps to the next timer, so that tests of delays are exact and take no time."""

import asyncio
import selectors


class _JumpingSelector(selectors.DefaultSelector):
    seconds = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting for something that will never happen"
        self.seconds += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.seconds


def run_in_virtual_time(coroutine):
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(coroutine)
