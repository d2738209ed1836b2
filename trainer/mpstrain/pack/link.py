"""Is a member's end of the connection to its pack.

The pack sends the request, and later a `Decision`. The member sends each new `Report`, and one `Wish`.
"""

import contextlib
import os
import queue
import signal
import threading
from multiprocessing.connection import Connection
from typing import NamedTuple

from mpstrain.contract.config.settings import TrainRequest
from mpstrain.contract.report.errors import InputError
from mpstrain.host.budget import Wish
from mpstrain.runtime.reporter import Reporter


class Decision(NamedTuple):
    may_have_preferred: bool = False
    refusal: InputError | None = None


class Link(Reporter):
    """Reports to the pack. If the pack is killed, it stops this member in good order, with a checkpoint."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)
        self._decisions: queue.SimpleQueue[Decision] = queue.SimpleQueue()
        super().__init__()

    def receive_request(self) -> TrainRequest:
        request: TrainRequest = self._connection.recv()
        threading.Thread(target=self._listen, name="pack", daemon=True).start()
        return request

    def update(self, **fields: object) -> None:
        with self._lock:
            super().update(**fields)
            self._send(self.report)

    def admit(self, wish: Wish) -> bool:
        self._send(wish)
        decision = self._decisions.get()
        if decision.refusal:
            raise decision.refusal
        return decision.may_have_preferred

    def _send(self, message: object) -> None:
        with self._lock, contextlib.suppress(ConnectionError):
            self._connection.send(message)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._decisions.put(self._connection.recv())
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
