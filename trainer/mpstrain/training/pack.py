"""A pack runs whole trainers side by side, on one device or spread over several GPUs, and reports on them as one run.

Its own process loads no torch and opens no context.
"""

import logging
import shlex
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from mpstrain.api import packs
from mpstrain.api.errors import ExitCode, InputError, MpstrainError, Reason
from mpstrain.api.report import Failure, Shutdown
from mpstrain.config.config import WorkingDirectory
from mpstrain.config.members import about_member
from mpstrain.config.request import Request
from mpstrain.config.resolve import check_here, refuse_changes_to
from mpstrain.cuda import nvml
from mpstrain.host import resources
from mpstrain.run import layout, records
from mpstrain.run import pack as stored_pack
from mpstrain.run.directory import RunDirectory, claim, logging_to, previous_config
from mpstrain.run.pack import Membership
from mpstrain.training import spreading
from mpstrain.training.member import Member
from mpstrain.training.pack_memory import MemoryBroker, refuse_too_many_processes
from mpstrain.training.reporter import Reporter
from mpstrain.training.stopping import Interrupted, StopRequest

log = logging.getLogger(__name__)

_LOOK_S = 0.2
# Of the members' codes, the first in this list is the pack's. Those that lead to another attempt come first.
_EXIT_CODES = (ExitCode.FAULT, ExitCode.SIGTERM, ExitCode.PROBE_REFUSED, ExitCode.BAD_INPUT, ExitCode.COMPLETED)


def train(
    requests: Mapping[str, Request], parallel: int | None, gpus: str | None, reporter: Reporter, stop: StopRequest
) -> int:
    """Trains the members, `parallel` at a time, below the `training.log_dir` that they share. Returns the exit code."""
    for name, request in requests.items():
        with about_member(name):
            check_here(request)
    requests = {name: stored_pack.with_absolute_paths(request) for name, request in requests.items()}
    uuids = spreading.choose_gpus(gpus, request.training) if gpus else []
    parallel = min(spreading.at_once(parallel, len(uuids)), len(requests))
    with claim(request) as directory:
        stored_pack.refuse_a_single_runs(directory.path)
        with logging_to(directory.path, lambda: directory.is_taken_over):
            log.info("%d members, %d at a time, in %s", len(requests), parallel, directory.path)
            try:
                folder = _Folder(directory, requests, gpus)
                # Finished members count too, because a member's result depends on its number of threads.
                members = folder.members(max(1, resources.cpu_count() // parallel))
                to_start = sum(member.awaits_its_start for member in members)
                refuse_too_many_processes(min(parallel, to_start), resources.free_memory())
                broker = MemoryBroker({} if request.training.device == "cpu" else nvml.free_memory())
                pack = _Pack(members, parallel, uuids, broker, reporter)
                stop.deferred = True
                pack.run(stop, folder.membership, lambda: folder.record(members))
                folder.conclude(members, is_refused=pack.is_refused)
            except OSError as error:
                raise MpstrainError(Reason.STORAGE_FAILED, f"cannot write to {directory.path}: {error}.") from None
            return pack.conclude(directory, stop.signal)


def membership(directory: Path | None, requests: Mapping[str, Request]) -> Membership:
    """A pack keeps its first working directory for as long as that exists, unless a stranger may have chosen it."""
    here = WorkingDirectory.here(*(request.task for request in requests.values()))
    stored = directory and stored_pack.read(directory)
    if not (directory and stored):
        return Membership(here, [directory / name for name in requests] if directory else [])
    others = [directory / name for name in {**stored.requests(), **requests}]
    first = stored_pack.trusted_origin(directory, stored)
    # A command that names its task again, after an attempt that trained nothing, may have come to the right folder.
    keeps_first = any(map(layout.checkpoints, others)) or any(
        request.sources.get("task") == layout.MEMBERS for request in requests.values()
    )
    return Membership(first if first and first.exists() and keeps_first else here, others)


class _Folder:
    """Changes an earlier pack's directory only once a member has begun, so that a refusal leaves it as it was."""

    def __init__(self, directory: RunDirectory, requests: Mapping[str, Request], gpus: str | None) -> None:
        self._directory, self._requests, self._gpus = directory, requests, gpus
        stored = stored_pack.read(directory.path)
        self._earlier = stored.requests() if stored else {}
        self._new = [name for name in requests if not (directory.path / name).exists()]
        self.membership = membership(directory.path, requests)
        for name, request in requests.items():
            with about_member(name):
                if config := previous_config(directory.path / name):
                    refuse_changes_to(config, self._own(name, request))
        if not stored:
            self.record([])

    def members(self, threads: int) -> list[Member]:
        """Returns each member with its own directory and its share of the CPU."""
        members = []
        for name, request in self._requests.items():
            stored_pack.adopt_if_finished(request, self._directory.path / name)
            own = self._own(name, request.with_keys({"training.threads": threads, **request.overrides}))
            members.append(Member(name, own, stored_pack.report_if_finished(request, self._directory.path / name)))
        return members

    def record(self, members: Sequence[Member]) -> None:
        """An earlier member that has trained stays in the record, even if it is refused or no longer asked for."""
        path = self._directory.path
        refused = {member.name for member in members if member.was_refused}
        trained = {name: request for name, request in self._earlier.items() if layout.checkpoints(path / name)}
        asked = {name: request for name, request in self._requests.items() if name not in refused & trained.keys()}
        self._directory.take_over()
        stored_pack.write(path, trained | asked, self.membership.started_in, self._gpus)

    def conclude(self, members: Sequence[Member], *, is_refused: bool) -> None:
        if self._directory.is_taken_over or not is_refused:
            self.record(members)
        else:
            for name in self._new:
                shutil.rmtree(self._directory.path / name, ignore_errors=True)

    def _own(self, name: str, request: Request) -> Request:
        return request.with_keys({"training.log_dir": str(self._directory.path / name)})


class _Pack:
    def __init__(
        self, members: list[Member], parallel: int, gpus: Sequence[str], broker: MemoryBroker, reporter: Reporter
    ) -> None:
        self._members, self._parallel, self._gpus, self._broker = members, parallel, gpus, broker
        self._reporter = reporter
        self._is_stopping = False
        self._refusal: InputError | None = None

    @property
    def is_refused(self) -> bool:
        """Returns whether members were started, and each of them was refused."""
        started = [member for member in self._members if member.exit_code is not None and not member.is_from_earlier]
        return bool(started) and all(member.was_refused for member in started)

    def run(self, stop: StopRequest, shared: Membership, on_beginning: Callable[[], None]) -> None:
        """Returns once every member has ended, or has been kept from starting."""
        self._publish()
        has_begun = False
        while self._running or (self._unstarted and not self._is_stopping):
            try:
                self._step(stop.signal, shared)
                if not has_begun and (has_begun := any(member.has_begun for member in self._members)):
                    on_beginning()
            except Interrupted:
                # A second Ctrl-C means that the members should not wait for their checkpoints either.
                self._stop_all(signal.SIGINT)

    def conclude(self, directory: RunDirectory, stop_signal: int | None) -> int:
        """Tells how each member ended, writes the last report, and returns the exit code."""
        path = directory.path
        for line in _table(self._members, path):
            log.info("%s", line)
        codes = {member.exit_code for member in self._members}
        if codes == {ExitCode.COMPLETED}:
            state, error, code = "completed", None, int(ExitCode.COMPLETED)
            log.info("Results: mpstrain report %s", shlex.quote(str(path)))
        elif stop_signal or not (error := self._error()):
            state, error, code = "interrupted", None, 128 + (stop_signal or signal.SIGTERM)
            log.info("stopped. To go on: mpstrain train --resume %s", shlex.quote(str(path)))
        else:
            # The codes of a refusal promise that no earlier work has changed.
            codes |= {ExitCode.FAULT} if directory.has_earlier_work and directory.is_taken_over else set()
            state, code = "failed", next(code for code in _EXIT_CODES if code in codes)
            log.error("%s: %s", error.reason, error.message)
        self._publish(state=state, error=error, shutdown=Shutdown.after(state, []))
        return code

    @property
    def _running(self) -> list[Member]:
        return [member for member in self._members if member.link]

    @property
    def _unstarted(self) -> list[Member]:
        return [member for member in self._members if member.awaits_its_start]

    def _step(self, stop_signal: int | None, shared: Membership) -> None:
        errors = (member.report.error for member in self._members)
        has_lost_mps = any(error and error.reason == Reason.MPS_LOST for error in errors)
        if (stop_signal or has_lost_mps) and not self._is_stopping:
            self._stop_all(stop_signal or signal.SIGTERM)
        if not self._is_stopping:
            for member in self._unstarted[: self._parallel - len(self._running)]:
                member.start(shared, min(self._gpus, key=[other.gpu for other in self._running].count, default=None))
            self._share_memory()
        ready = wait([member.link.connection for member in self._members if member.link], _LOOK_S)
        for member in self._running:
            if member.link and member.link.connection in ready:
                member.receive()
        if ready:
            self._publish()

    def _stop_all(self, number: int) -> None:
        self._is_stopping = True
        for member in self._running:
            member.signal(number)

    def _share_memory(self) -> None:
        try:
            self._broker.share(self._running)
        except InputError as refusal:
            self._refusal, self._is_stopping = refusal, True
            for member in self._running:
                member.decide(refusal)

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


def _table(members: Sequence[Member], directory: Path) -> list[str]:
    """Returns a row for each member, with the best score first."""
    summaries = {
        member: records.summary_if_sound(directory / member.name) if member.exit_code == ExitCode.COMPLETED else None
        for member in members
    }
    scores = {member: own.score for member, own in summaries.items() if own and own.score is not None}
    measures = dict.fromkeys(name for own in summaries.values() if own for name in own.task_measures)
    rows = [["member", "result", "score", *measures, "return"]]
    for member in sorted(members, key=lambda member: (member not in scores, -scores.get(member, 0))):
        own, played = summaries[member], member.report.evaluation
        numbers = (
            scores.get(member),
            *(own and own.task_measures.get(name) for name in measures),
            played and played.mean_return,
        )
        rows.append([member.name, _result(member), *("" if number is None else f"{number:.4g}" for number in numbers)])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _result(member: Member) -> str:
    if member.report.error:
        return f"failed with {member.report.error.reason}"
    if member.exit_code is None:
        return "not started"
    return f"{member.report.state}{' earlier' if member.is_from_earlier else ''}"
