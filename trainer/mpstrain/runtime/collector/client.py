"""The learner calls the collector through this client. Every wait has a deadline, and every failure has a name."""

import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from mpstrain.contract.config.settings import TrainConfig
from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.devices.routing import Route
from mpstrain.host.worker import Worker, WorkerDied, WorkerFailed
from mpstrain.runtime.processes import START_UP_S

if TYPE_CHECKING:
    from mpstrain.env import EnvSpec
    from mpstrain.runtime.collector.server import Collector

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Pending(Generic[Result]):
    """Stands for a request that was sent to the collector. Results must be taken in the order of the requests."""

    def __init__(self, client: "CollectorClient") -> None:
        self._client = client

    def result(self) -> Result:
        value: Result = self._client.receive(self)
        return value


class CollectorClient:
    def __init__(self, worker: Worker) -> None:
        self.timeout = START_UP_S
        self._worker = worker
        self._unanswered: deque[Pending[Any]] = deque()

    @property
    def idle(self) -> bool:
        return not self._unanswered

    def start(self, config: TrainConfig, route: Route, threads: int, descriptor: int) -> "Pending[EnvSpec]":
        """Makes the Collector, which builds the task. This must be the first request."""
        return self._send(_start, config, route, threads, descriptor)

    def submit(
        self,
        method: Callable[Concatenate["Collector", Parameters], Result],
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Pending[Result]:
        """Has the collector's process call a method, as in `submit(Collector.evaluate, checkpoint)`."""
        return self._send(_call, method, args, kwargs)

    def receive(self, request: Pending[Any]) -> Any:
        assert request is self._unanswered[0], "an earlier request's result has not been taken"
        with named_failures():
            try:
                value = self._worker.result(self.timeout)
            except (WorkerFailed, MpstrainError):
                # An error is an answer too. After a time-out or a death, the request stays unanswered.
                self._unanswered.popleft()
                raise
        self._unanswered.popleft()
        return value

    def _send(self, function: Callable[..., Result], *args: object) -> Pending[Result]:
        request = Pending[Result](self)
        self._unanswered.append(request)
        self._worker.submit(function, *args)
        return request


@contextmanager
def named_failures() -> Iterator[None]:
    try:
        yield
    except WorkerDied as error:
        killed = error.exit_code == -signal.SIGKILL
        hint = " That is often the kernel's answer to a lack of memory." if killed else ""
        raise MpstrainError(Reason.COLLECTOR_DIED, f"the collector {error}.{hint}") from None
    except WorkerFailed as error:
        raise MpstrainError(Reason.COLLECTOR_FAILED, f"the collector raised an error.\n{error}".strip()) from None
    except TimeoutError as error:
        raise MpstrainError(
            Reason.STALL_DEADLINE,
            f"the collector is alive but stuck: {error}. If the task is that slow, raise training.stall_timeout_s.",
        ) from None


# The rest runs in the collector's process.

_collector: "Collector"


def _start(config: TrainConfig, route: Route, threads: int, descriptor: int) -> "EnvSpec":
    from mpstrain.runtime.collector import server

    global _collector
    _collector = server.start(config, route, threads, descriptor)
    return _collector.spec()


def _call(method: Callable[..., Result], args: tuple[object, ...], kwargs: dict[str, object]) -> Result:
    return method(_collector, *args, **kwargs)
