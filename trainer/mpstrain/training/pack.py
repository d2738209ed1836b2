"""A pack runs whole trainers side by side on one device, and reports on them as one run.

Its own process loads no torch and opens no context. It checks memory for all members together, since each alone would
see the same free memory and take it for its own.
"""

import logging
import shlex
import signal
from collections.abc import Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from mpstrain.api import packs
from mpstrain.api.errors import ExitCode, InputError, MpstrainError, Reason
from mpstrain.api.report import Failure, Shutdown
from mpstrain.config.members import about_member
from mpstrain.config.request import Request
from mpstrain.config.resolve import check_here
from mpstrain.cuda import nvml
from mpstrain.host import resources
from mpstrain.host.resources import Needs, Wish, total
from mpstrain.run.directory import claim, logging_to
from mpstrain.run.pack import adopt_if_finished, refuse_a_single_runs, report_if_finished, store_requests
from mpstrain.training.member import Member
from mpstrain.training.reporter import Reporter
from mpstrain.training.stopping import Interrupted, StopRequest

log = logging.getLogger(__name__)

_LOOK_S = 0.2
# Of the members' codes, the first in this list is the pack's. Those that lead to another attempt come first.
_EXIT_CODES = (ExitCode.FAULT, ExitCode.SIGTERM, ExitCode.PROBE_REFUSED, ExitCode.BAD_INPUT, ExitCode.COMPLETED)

# A member's two processes take at least this much once they have loaded torch.
_PROCESSES_BYTES = 300 * 2**20


def train(requests: Mapping[str, Request], parallel: int, reporter: Reporter, stop: StopRequest) -> int:
    """Trains the members, `parallel` at a time, below the `training.log_dir` that they share. Returns the exit code."""
    for name, request in requests.items():
        with about_member(name):
            check_here(request)
    parallel = min(parallel, len(requests))
    with claim(request) as directory:
        refuse_a_single_runs(directory.path)
        with logging_to(directory.path):
            log.info("%d members, %d at a time, in %s", len(requests), parallel, directory.path)
            # Finished members count too, because a member's result depends on its number of threads.
            members = _members(directory.path, requests, max(1, resources.cpu_count() // parallel))
            to_start = sum(member.awaits_its_start for member in members)
            refuse_too_many_processes(min(parallel, to_start), resources.free_memory())
            pack = _Pack(members, parallel, reporter, {} if request.training.device == "cpu" else nvml.free_memory())
            stop.deferred = True
            pack.run(stop)
            return pack.conclude(directory.path, stop.signal)


def _members(directory: Path, requests: Mapping[str, Request], threads: int) -> list[Member]:
    """Records the members, and returns each with its own directory and its share of the CPU."""
    members = []
    try:
        store_requests(directory, requests)
        for name, request in requests.items():
            own = directory / name
            adopt_if_finished(request, own)
            overrides = {"training.threads": threads, **request.overrides, "training.log_dir": str(own)}
            members.append(Member(name, request.with_keys(overrides), report_if_finished(request, own)))
    except OSError as error:
        raise MpstrainError(Reason.STORAGE_FAILED, f"cannot write to {directory}: {error}.") from None
    return members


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
        return [member for member in self._members if member.link]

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
        waiting = {member: member.wish for member in self._running if member.wish and not member.granted}
        if not waiting or (self._free is None and len(waiting) < len(self._running)):
            return
        sharing = next(iter(waiting)).report.cuda_process_sharing
        gpu = (sharing and sharing.learner_gpu_uuid) or ""
        # Unlike the members' own figures, this is of one moment, with every context and simulator in it.
        free_now = nvml.free_memory().get(gpu) if gpu in self._free_at_first else None
        if self._free is None:
            on_device = min(wish.free_on_device or 0 for wish in waiting.values()) if free_now is None else free_now
            self._free = Needs(resources.free_memory(), on_device)
            held = max(0, self._free_at_first.get(gpu, 0) - on_device)
            try:
                refuse_what_does_not_fit(list(waiting.values()), self._free, held)
            except InputError as refusal:
                self._refusal, self._is_stopping = refusal, True
                for member in waiting:
                    member.decide(refusal)
                return
        elif free_now is not None:
            allocated = total(member.granted for member in self._running if member.granted and member.has_allocated)
            self._free = Needs(self._free.host, free_now + allocated.device)
        for member, wish in waiting.items():
            taken = total(other.granted for other in self._running if other.granted)
            promised = total(theirs.least for other, theirs in waiting.items() if other != member and not other.granted)
            if granted := grant(wish, taken, promised, self._free):
                member.granted = granted
                member.decide(granted == wish.preferred)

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


def refuse_too_many_processes(count: int, free_on_host: int) -> None:
    """Comes before any member starts, since their start-up alone could use up the memory."""
    if count * _PROCESSES_BYTES > free_on_host:
        needed, fitting = count * _PROCESSES_BYTES, free_on_host // _PROCESSES_BYTES
        raise _refusal(count, needed, free_on_host, "of host memory just to start", f"At most {fitting}")


def refuse_what_does_not_fit(wishes: Sequence[Wish], free: Needs, held_on_device: int = 0) -> None:
    """`held_on_device` is what these members have taken so far, of which fewer members would leave their share free."""
    share = Needs(0, held_on_device // len(wishes))
    least, free = [total([wish.least, share]) for wish in wishes], total([free, *[share] * len(wishes)])
    needed = total(least)
    if needed.fit_in(free):
        return
    fitting = max(count for count in range(len(least)) if total(least[:count]).fit_in(free))
    if needed.device > free.device:
        raise _refusal(len(least), needed.device, free.device, "on the GPU", str(fitting))
    raise _refusal(len(least), needed.host, free.host, "of host memory", str(fitting))


def grant(wish: Wish, taken: Needs, promised: Needs, free: Needs) -> Needs | None:
    """Returns what a member may have, or None if it must wait. `promised` is the least that other waiting ones need."""
    if wish.preferred and total([wish.preferred, taken, promised]).fit_in(free):
        return wish.preferred
    # With no other member to wait for, its own check decides.
    return wish.least if total([wish.least, taken]).fit_in(free) or not any(taken) else None


def _refusal(count: int, needed: int, free: int, where: str, fitting: str) -> InputError:
    return InputError(
        Reason.INSUFFICIENT_MEMORY,
        f"{count} members need at least {needed:,} bytes ({needed / 2**30:,.2f} GiB) {where}, and {free:,} are free. "
        f"{fitting} of them would fit. Run fewer at once, "
        "or lower algo.replay_buffer_n, algo.num_envs or algo.batch_size.",
    )
