"""The learner's handle on the collector. Every wait has a deadline, and every way to fail has a name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.host.worker import Worker, WorkerDied, WorkerFailed
from mpstrain.runtime.processes import START_UP_S


class CollectorLink:
    """It names the collector's methods, so that this side never imports what that side runs."""

    def __init__(self, worker: Worker) -> None:
        self.timeout = START_UP_S
        self._worker = worker
        self._awaited = 0

    @property
    def idle(self) -> bool:
        return self._awaited == 0

    def call(self, method: str, *args: object) -> Any:
        self.submit(method, *args)
        return self.result()

    def submit(self, method: str, *args: object) -> None:
        self._awaited += 1
        self._worker.submit(_dispatch, method, *args)

    def result(self) -> Any:
        with named_failures():
            try:
                value = self._worker.result(self.timeout)
            except (WorkerFailed, MpstrainError):
                self._awaited -= 1
                raise
        self._awaited -= 1
        return value


@contextmanager
def named_failures() -> Iterator[None]:
    try:
        yield
    except WorkerDied as error:
        hint = " That is often the kernel's answer to a lack of memory." if "SIGKILL" in str(error) else ""
        raise MpstrainError(Reason.COLLECTOR_DIED, f"the collector {error}.{hint}") from None
    except WorkerFailed as error:
        raise MpstrainError(Reason.COLLECTOR_FAILED, f"the collector raised an error.\n{error}".strip()) from None
    except TimeoutError as error:
        raise MpstrainError(
            Reason.STALL_DEADLINE,
            f"the collector is alive but stuck: {error}. If the task is that slow, raise training.stall_timeout_s.",
        ) from None


_collectors: list[object] = []


def _dispatch(method: str, *args: Any) -> object:
    """Runs in the collector's process. The first request, `start`, makes the collector."""
    if method == "start":
        from mpstrain.runtime.collector import Collector

        _collectors.append(Collector(*args))
        method, args = "spec", ()
    return getattr(_collectors[0], method)(*args)
