"""Is the pack's handle on one member: its process, its latest report, and the memory that it asked for."""

import contextlib
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import IO

from mpstrain.contract.config.settings import TrainRequest
from mpstrain.contract.report.errors import ExitCode
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import Failure, Report
from mpstrain.host.budget import Needs, Wish
from mpstrain.host.stop_signals import stop_signals
from mpstrain.host.worker import WorkerDied
from mpstrain.pack.link import Decision

_LAST_WORDS_S = 2.0


class Member:
    def __init__(self, name: str, request: TrainRequest, earlier: Report | None) -> None:
        """`earlier` is the report of a member that an earlier attempt has finished, which is never started."""
        self.name, self.request = name, request
        self.is_from_earlier = earlier is not None
        self.report = earlier or Report(kind="report", version=1)
        self.exit_code: int | None = ExitCode.COMPLETED if earlier else None
        self.wish: Wish | None = None
        self.granted: Needs | None = None
        # This is open from the member's start to its end.
        self.connection: Connection | None = None

    @property
    def awaits_its_start(self) -> bool:
        return self.connection is None and self.exit_code is None

    @property
    def has_allocated(self) -> bool:
        """Its start-up is over, so it holds the GPU memory that it was granted, or as much of that as it needs."""
        return self.report.first_iteration is not None

    def start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # It stays in our process group, so that Ctrl-Z stops it too.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "mpstrain", "member", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="backslashreplace",
                pass_fds=(theirs.fileno(),),
            )
        self.connection = Connection(ours.detach())
        self._showing = threading.Thread(target=self._show, args=(self._process.stdout,), daemon=True)
        self._showing.start()
        self.send(self.request)

    def send(self, message: TrainRequest | Decision) -> None:
        assert self.connection
        # If the process is gone, `receive` finds out how it ended.
        with contextlib.suppress(ConnectionError):
            self.connection.send(message)

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def receive(self) -> None:
        """Takes in one message, or the member's end."""
        assert self.connection
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            self._note_end(self._process.wait())
            return
        if isinstance(message, Wish):
            self.wish = message
        else:
            self.report = message

    def _note_end(self, code: int) -> None:
        assert self.connection
        self.connection.close()
        self._showing.join(_LAST_WORDS_S)
        self.connection = self.granted = None
        if self.report.state == "completed":
            # Its work is done, even if a signal then reached it on its way out.
            self.exit_code = ExitCode.COMPLETED
        elif self.report.error:
            self.exit_code = code if code in (ExitCode.BAD_INPUT, ExitCode.PROBE_REFUSED) else ExitCode.FAULT
        elif any(code in (-number, 128 + number) for number in stop_signals()):
            self.exit_code, self.report = ExitCode.SIGTERM, self.report.model_copy(update={"state": "interrupted"})
        else:
            advice = " If the kernel did that for lack of memory, run fewer at once." if code == -signal.SIGKILL else ""
            error = Failure(reason=Reason.TRAINER_FAILED, message=f"its process {WorkerDied(code)}.{advice}")
            self.exit_code = ExitCode.FAULT
            self.report = self.report.model_copy(update={"state": "failed", "error": error})

    def _show(self, output: IO[str]) -> None:
        with output:
            for line in output:
                sys.stderr.write(f"[{self.name}] {line.rstrip()}\n")
