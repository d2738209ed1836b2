"""Holds both ends of the link between a pack and one of its members, which is a trainer in a process of its own."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
from typing import IO

from mpstrain.api.errors import ExitCode, InputError, Reason
from mpstrain.api.report import Failure, Report
from mpstrain.config.request import Request
from mpstrain.cuda.nvml import display_uuid
from mpstrain.cuda.visibility import VISIBLE
from mpstrain.host.process import Link, WorkerDied, start_module, stop_signals
from mpstrain.host.resources import Needs, Wish
from mpstrain.mps.control import LOG_VARIABLE, PIPE_VARIABLE
from mpstrain.run.pack import Membership
from mpstrain.training.reporter import Reporter

_LAST_WORDS_S = 2.0


class PackReporter(Reporter):
    """Is the member's end. If the pack is killed, it stops the member in good order, with a checkpoint."""

    request: Request
    membership: Membership

    def __init__(self, descriptor: int) -> None:
        self._link = Link[Member](descriptor)
        self._decisions: queue.SimpleQueue[bool | InputError] = queue.SimpleQueue()
        super().__init__()

    def wait_for_request(self) -> Request:
        self._link.receive(self)
        threading.Thread(target=self._listen, name="pack", daemon=True).start()
        return self.request

    def update(self, **fields: object) -> None:
        with self._lock:
            super().update(**fields)
            self._link.send(Member.take_report, self.report)

    def admit(self, wish: Wish) -> bool:
        with self._lock:
            self._link.send(Member.take_wish, wish)
        decision = self._decisions.get()
        if isinstance(decision, InputError):
            raise decision
        return decision

    def take_request(self, request: Request, membership: Membership) -> None:
        self.request, self.membership = request, membership

    def take_decision(self, decision: bool | InputError) -> None:
        self._decisions.put(decision)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._link.receive(self)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


class Member:
    """Is the pack's end: the member's process, its latest report, and the memory that it asked for."""

    def __init__(self, name: str, request: Request, earlier: Report | None) -> None:
        """`earlier` is the report of a member that an earlier attempt has finished, which is never started."""
        self.name, self.request = name, request
        self.is_from_earlier = earlier is not None
        self.report = earlier or Report(kind="report", version=1)
        self.exit_code: int | None = ExitCode.COMPLETED if earlier else None
        # If members are spread over GPUs, this is the UUID of its own.
        self.gpu: str | None = None
        self.wish: Wish | None = None
        self.granted: Needs | None = None
        # This is open from the member's start to its end.
        self.link: Link[PackReporter] | None = None

    @property
    def awaits_its_start(self) -> bool:
        return self.link is None and self.exit_code is None

    @property
    def has_begun(self) -> bool:
        """Its start-up is over, so it has written to its directory, and holds the GPU memory that it needs."""
        return self.report.first_iteration is not None

    @property
    def was_refused(self) -> bool:
        shutdown = self.report.shutdown
        is_refusal = shutdown.classification == "refused" if shutdown else self.exit_code == ExitCode.BAD_INPUT
        return is_refusal and not self.has_begun

    def start(self, membership: Membership, gpu: str | None) -> None:
        self.gpu, variables = gpu, dict(os.environ)
        if gpu:
            # Its probe then finds the daemon that is recorded for that GPU.
            variables = {name: value for name, value in variables.items() if name not in (PIPE_VARIABLE, LOG_VARIABLE)}
            variables[VISIBLE] = display_uuid(gpu)
        # It stays in our process group, so that Ctrl-Z stops it too.
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process, self.link = start_module(
            ("mpstrain", "member"), (), env=variables, encoding="utf-8", errors="backslashreplace", **output
        )
        self._showing = threading.Thread(target=self._show, args=(self._process.stdout,), daemon=True)
        self._showing.start()
        self.link.send(PackReporter.take_request, self.request, membership)

    def decide(self, decision: bool | InputError) -> None:
        """Tells it whether it may have the memory that it prefers, or why it may have none."""
        assert self.link
        self.link.send(PackReporter.take_decision, decision)

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def receive(self) -> None:
        """Takes in one message, or the member's end."""
        assert self.link
        try:
            self.link.receive(self)
        except (EOFError, OSError):
            self.link.connection.close()
            self._note_end(self._process.wait())

    def take_report(self, report: Report) -> None:
        self.report = report

    def take_wish(self, wish: Wish) -> None:
        self.wish = wish

    def _note_end(self, code: int) -> None:
        self._showing.join(_LAST_WORDS_S)
        self.link = self.granted = None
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
