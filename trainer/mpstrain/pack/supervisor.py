"""Starts a pack's members, passes signals on to them, and reports on all of them as one run."""

import logging
import shlex
import signal
from collections.abc import Mapping
from multiprocessing.connection import wait
from pathlib import Path

from mpstrain.contract.config.members import about_member
from mpstrain.contract.config.settings import TrainRequest
from mpstrain.contract.report import packs
from mpstrain.contract.report.errors import ExitCode, InputError
from mpstrain.contract.report.evidence import Shutdown
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import Failure
from mpstrain.devices import nvml
from mpstrain.host import limits
from mpstrain.host.budget import Needs, total
from mpstrain.pack import admission, directory
from mpstrain.pack.link import Decision
from mpstrain.pack.member import Member
from mpstrain.runtime import run_directory, run_log, settling
from mpstrain.runtime.reporter import Reporter
from mpstrain.runtime.signals import Interrupted, StopRequest

log = logging.getLogger(__name__)

_LOOK_S = 0.2
# Of the members' codes, the first in this list is the pack's. Those that lead to another attempt come first.
_EXIT_CODES = (ExitCode.FAULT, ExitCode.SIGTERM, ExitCode.PROBE_REFUSED, ExitCode.BAD_INPUT, ExitCode.COMPLETED)


def train(requests: Mapping[str, TrainRequest], parallel: int, reporter: Reporter, stop: StopRequest) -> int:
    """Trains the members, `parallel` at a time, below the `training.log_dir` that they share. Returns the exit code."""
    for name, request in requests.items():
        with about_member(name):
            config = settling.check_request(request)
    parallel = min(parallel, len(requests))
    with run_directory.claimed(config) as claimed:
        directory.refuse_a_single_runs(claimed.path)
        with run_log.kept_in(claimed.path):
            log.info("%d members, %d at a time, in %s", len(requests), parallel, claimed.path)
            # Finished members count too, because a member's result depends on its number of threads.
            members = directory.prepare(claimed.path, requests, max(1, limits.cpu_count() // parallel))
            to_start = sum(member.awaits_its_start for member in members)
            admission.refuse_too_many_processes(min(parallel, to_start), limits.free_memory())
            pack = _Pack(members, parallel, reporter, {} if config.training.device == "cpu" else nvml.free_memory())
            stop.deferred = True
            pack.run(stop)
            return pack.conclude(claimed.path, stop.signal)


class _Pack:
    def __init__(self, members: list[Member], parallel: int, reporter: Reporter, free_on_gpus: dict[str, int]) -> None:
        self._members, self._parallel, self._reporter = members, parallel, reporter
        self._free_at_first = free_on_gpus
        self._is_stopping = False
        # This is what would be free if the members had built their tasks, and had allocated no replay.
        self._free: Needs | None = None
        self._refusal: InputError | None = None

    def run(self, stop: StopRequest) -> None:
        """Returns once every member has ended, or has been kept from starting."""
        self._publish()
        while self._running or (self._unstarted and not self._is_stopping):
            try:
                self._step(stop.signal)
            except Interrupted:
                # A second Ctrl-C means that the members should not wait for their checkpoints either.
                self._stop_all(signal.SIGINT)

    def conclude(self, path: Path, stop_signal: int | None) -> int:
        """Tells how each member ended, writes the last report, and returns the exit code."""
        for member in self._members:
            log.info("%s: %s", member.name, _describe(member))
        codes = {member.exit_code for member in self._members}
        if codes == {ExitCode.COMPLETED}:
            state, error, code = "completed", None, int(ExitCode.COMPLETED)
            log.info("Results: mpstrain report %s", shlex.quote(str(path)))
        elif stop_signal or not (error := self._error()):
            state, error, code = "interrupted", None, 128 + (stop_signal or signal.SIGTERM)
            log.info("stopped. To go on: mpstrain train --resume %s", shlex.quote(str(path)))
        else:
            state, code = "failed", next(code for code in _EXIT_CODES if code in codes)
            log.error("%s: %s", error.reason, error.message)
        self._publish(state=state, error=error, shutdown=Shutdown.after(state, []))
        return code

    @property
    def _running(self) -> list[Member]:
        return [member for member in self._members if member.connection]

    @property
    def _unstarted(self) -> list[Member]:
        return [member for member in self._members if member.awaits_its_start]

    def _step(self, stop_signal: int | None) -> None:
        errors = (member.report.error for member in self._members)
        has_lost_mps = any(error and error.reason == Reason.MPS_LOST for error in errors)
        if (stop_signal or has_lost_mps) and not self._is_stopping:
            self._stop_all(stop_signal or signal.SIGTERM)
        if not self._is_stopping:
            for member in self._unstarted[: self._parallel - len(self._running)]:
                member.start()
            self._share_memory()
        ready = wait([member.connection for member in self._members if member.connection], _LOOK_S)
        for member in self._running:
            if member.connection in ready:
                member.receive()
        if ready:
            self._publish()

    def _stop_all(self, number: int) -> None:
        self._is_stopping = True
        for member in self._running:
            member.signal(number)

    def _share_memory(self) -> None:
        waiting = {member: member.wish for member in self._running if member.wish and not member.granted}
        if not waiting or (self._free is None and len(waiting) < len(self._running)):
            return
        sharing = next(iter(waiting)).report.cuda_process_sharing
        gpu = (sharing and sharing.learner_gpu_uuid) or ""
        # Unlike the members' own figures, this is of one moment, with every context and simulator in it.
        free_now = nvml.free_memory().get(gpu) if gpu in self._free_at_first else None
        if self._free is None:
            on_device = min(wish.free_on_device or 0 for wish in waiting.values()) if free_now is None else free_now
            self._free = Needs(limits.free_memory(), on_device)
            held = max(0, self._free_at_first.get(gpu, 0) - on_device)
            try:
                admission.refuse_what_does_not_fit(list(waiting.values()), self._free, held)
            except InputError as refusal:
                self._refusal, self._is_stopping = refusal, True
                for member in waiting:
                    member.send(Decision(refusal=refusal))
                return
        elif free_now is not None:
            allocated = total(member.granted for member in self._running if member.granted and member.has_allocated)
            self._free = Needs(self._free.host, free_now + allocated.device)
        for member, wish in waiting.items():
            taken = total(other.granted for other in self._running if other.granted)
            promised = total(theirs.least for other, theirs in waiting.items() if other != member and not other.granted)
            if granted := admission.grant(wish, taken, promised, self._free):
                member.granted = granted
                member.send(Decision(may_have_preferred=granted == wish.preferred))

    def _error(self) -> Failure | None:
        if self._refusal:
            return Failure(reason=self._refusal.reason, message=self._refusal.message)
        errors = {member.name: member.report.error for member in self._members if member.report.error}
        if not errors:
            return None
        # What befell the whole pack comes before a member's own fault.
        first, *others = sorted(
            errors, key=lambda name: not (errors[name].disk_full or errors[name].reason == Reason.MPS_LOST)
        )
        subject = f"member {first}" + (f" (and {', '.join(others)} failed too)" if others else "")
        return errors[first].model_copy(update={"message": f"{subject}: {errors[first].message}"})

    def _publish(self, **fields: object) -> None:
        reports = [packs.MemberReport(member.name, member.report, member.is_from_earlier) for member in self._members]
        # The operator first asks when the pack is running, and then every member's proof must be there.
        is_probing = not self._running or any(member.report.state == "starting" for member in self._running)
        state = {} if is_probing else {"state": "running"}
        self._reporter.update(**packs.fold(reports) | state | fields)


def _describe(member: Member) -> str:
    report = member.report
    if report.error:
        return f"failed with {report.error.reason}"
    if member.exit_code is None:
        return "was not started"
    score = f", and scores {report.evaluation.mean_return:.1f}" if report.evaluation else ""
    return f"{report.state}{' earlier' if member.is_from_earlier else ''}{score}"
