"""Checks that the probe's result stays true for the whole run: the daemon and the server stay the same, and sound."""

import contextlib
import itertools
import threading
from functools import partial

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.cuda.nvml import within
from mpstrain.host.process import Worker
from mpstrain.mps import discovery
from mpstrain.mps.control import Control, server_process

_LOOK_S = 0.25
_LOOKS_PER_QUERY = 20
# A daemon that is busy with another caller is not lost.
_QUERY_ATTEMPTS = 3
_EVICT_S = 10.0


class Watch:
    """This base class watches nothing. It is for a run that did not ask for MPS, and so cannot lose it."""

    # Once MPS has been lost, this says how.
    lost: str | None = None

    def start(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def verify(self) -> str | None:
        """Checks right now, and returns `lost`."""
        return self.lost

    def loss(self) -> MpstrainError | None:
        """Checks right now, and returns the error with which the run must end, if MPS is lost."""
        if how := self.verify():
            advice = "Once MPS is back, run again to resume from the last checkpoint."
            return MpstrainError(Reason.MPS_LOST, f"{how} during training. {advice}")
        return None

    def evict(self, *clients: int) -> None:
        """Takes clients off the server before they are killed, since their kernels in flight could corrupt others'."""

    def evict_if_orphaned(self, worker: Worker) -> None:
        """Has the worker evict itself if this process is killed."""


class DaemonWatch(Watch):
    """Watches the daemon from a thread of its own, so that the training loop only has to read `lost`."""

    def __init__(self, daemon: discovery.Daemon, server: int) -> None:
        self._daemon, self._server = daemon, server
        self._server_is_visible = server_process(server) is not None
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._keep_looking, name="mps-watch", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def verify(self) -> str | None:
        self.lost = self.lost or self._look() or self._query()
        return self.lost

    def evict(self, *clients: int) -> None:
        _evict(self._daemon.control, self._server, *clients)

    def evict_if_orphaned(self, worker: Worker) -> None:
        worker.if_orphaned(partial(_evict, self._daemon.control, self._server, worker.pid))

    def _keep_looking(self) -> None:
        for look in itertools.count(1):
            if self._stopped.wait(_LOOK_S) or self.lost:
                return
            if found := self._look() or (None if look % _LOOKS_PER_QUERY else self._query()):
                self.lost = found

    def _look(self) -> str | None:
        if self._server_is_visible and not server_process(self._server):
            return f"the MPS server (PID {self._server}) ended"
        try:
            same = discovery.identity(self._daemon.control.socket) == self._daemon.identity
        except MpstrainError:
            return "the MPS daemon's socket went away"
        return None if same else "the MPS daemon was replaced"

    def _query(self) -> str | None:
        for _ in range(_QUERY_ATTEMPTS):
            try:
                if self._server in self._daemon.control.servers():
                    faulted = self._daemon.control.has_faulted(self._server)
                    return f"a client's GPU fault hit the MPS server (PID {self._server})" if faulted else None
                found = f"the MPS daemon no longer lists its server (PID {self._server})"
            except MpstrainError:
                found = "the MPS daemon stopped answering"
        return found


def _evict(control: Control, server: int, *clients: int) -> None:
    def terminate() -> None:
        listed = control.clients(server)
        for client in clients:
            if client in listed:
                control.send(f"terminate_client {server} {client}", timeout=_EVICT_S)

    # To a daemon in another PID namespace, our numbers mean other processes, perhaps a stranger's run.
    if server_process(server):
        with contextlib.suppress(MpstrainError, TimeoutError):
            within(_EVICT_S, terminate)
