"""Tells how an attempt ended in three ways: by the summary, the last report and the exit code."""

import contextlib
import errno
import logging
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mpstrain.api.errors import ExitCode, MpstrainError, ProbeRefused, Reason
from mpstrain.api.report import (
    MOST_WARNINGS,
    Evaluation,
    Execution,
    Failure,
    ProcessSharing,
    ReplayIngress,
    RuntimeManifest,
    Shutdown,
    Summary,
    WallClock,
    describe_score,
)
from mpstrain.host.console import WarningLog
from mpstrain.run import layout
from mpstrain.run.directory import RunDirectory
from mpstrain.training.reporter import Reporter
from mpstrain.training.stopping import Interrupted, StopRequest

log = logging.getLogger(__name__)

# With less than this, a task's or a compiler's own writes fail too, with errors of their own.
_NO_ROOM_BYTES = 2**20
_MAY_BE_THE_DISKS = (Reason.STORAGE_FAILED, Reason.LEARNER_FAILED, Reason.COLLECTOR_FAILED)


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """Holds what training adds to the summary. All fields but `ingress` become the summary's of the same names."""

    completed_iterations: int = 0
    total_env_steps: int = 0
    final_mean_reward: float | None = None
    resumed_from_iteration: int | None = None
    replay_refilled: bool = False
    dropped_transitions: int = 0
    contact_overflows: int | None = None
    wall_clock: WallClock | None = None
    ingress: ReplayIngress | None = None


@dataclass
class Outcome:
    """Each phase of an attempt adds what it has learned, so that any ending can be told."""

    directory: RunDirectory
    reporter: Reporter
    evidence: ProcessSharing
    error: MpstrainError | None = None
    signal: int | None = None
    execution: Execution | None = None
    evaluation: Evaluation | None = None
    task_measures: dict[str, float] = field(default_factory=dict)
    score: float | None = None
    best_iteration: int | None = None
    # Training replaces these functions once it begins.
    measure: Callable[[], Measurements] = Measurements
    checkpoint_bytes: Callable[[], int] = int
    _started: float = field(default_factory=time.monotonic)
    _cleanups: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _cleanup_errors: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._warnings: WarningLog = WarningLog(
            lambda: self.reporter.update(warnings=self._warnings.seen[-MOST_WARNINGS:])
        )

    @contextlib.contextmanager
    def recording(self, stop: StopRequest) -> Iterator[None]:
        """Notes the block's warnings and how it ends, and then cleans up."""
        self._cleanups.enter_context(self._warnings.listening())
        try:
            yield
        except Interrupted:
            self.signal = stop.signal
        except MpstrainError as error:
            if stop.has_interrupted:
                # A library that is interrupted, as in its import, may raise an error of its own instead.
                self.signal = stop.signal
            else:
                self.error = error
            if isinstance(error, ProbeRefused):
                self.evidence = error.evidence
        finally:
            stop.deferred = True
            self._cleanups.close()

    def on_exit(self, cleanup: Callable[[], object]) -> None:
        """Registers a clean-up. The last one added runs first. One that fails is reported, and the others still run."""

        def attempt() -> None:
            try:
                cleanup()
            except Exception as error:
                self._cleanup_errors.append(f"{type(error).__name__}: {error}")

        self._cleanups.callback(attempt)

    def wall_clock(self, training_began: float, checkpoint_seconds: float, env_steps: int) -> WallClock:
        seconds = time.monotonic() - self._started
        return WallClock(
            seconds=round(seconds, 3),
            start_up_seconds=round(training_began - self._started, 3),
            checkpoint_seconds=round(checkpoint_seconds, 3),
            steps_per_second=round(env_steps / seconds, 1),
        )

    def publish(self) -> int:
        """Writes the summary and the last report, and returns the exit code. A refusal spares earlier work."""
        summary, code = self._summary()
        manifest = summary.runtime_manifest
        if self.directory.is_taken_over or not (manifest.shutdown and manifest.shutdown.classification == "refused"):
            try:
                self.directory.write_summary(summary)
            except OSError as error:
                problem = f"could not write {self.directory.path / layout.SUMMARY}: {error.strerror}."
                if summary.status == "completed":
                    self.error = MpstrainError(Reason.STORAGE_FAILED, f"{problem} Make room, and resume the run.")
                    summary, code = self._summary()
                else:
                    log.warning("%s", problem)
        self.reporter.update(
            state=summary.status,
            error=summary.error,
            shutdown=summary.runtime_manifest.shutdown,
            evaluation=self.evaluation,
            measures=self.task_measures,
            replay_ingress=manifest.replay_ingress,
            cuda_process_sharing=self.evidence,
        )
        self._tell(summary)
        return code

    def _summary(self) -> tuple[Summary, int]:
        measured = dict(vars(self.measure()))
        ingress = measured.pop("ingress")
        status, classification, code = self._verdict()
        failure = self.error and failure_of(self.error, self.directory.path, self.checkpoint_bytes())
        shutdown = Shutdown(classification=classification, cleanup_errors=self._cleanup_errors)
        summary = Summary(
            status=status,
            policy_sha256=self.reporter.report.policy_sha256,
            evaluation=self.evaluation,
            task_measures=self.task_measures,
            score=self.score,
            best_iteration=self.best_iteration,
            warnings=tuple(self._warnings.seen),
            error=failure,
            runtime_manifest=RuntimeManifest(
                cuda_process_sharing=self.evidence,
                replay_ingress=ingress,
                execution=self.execution,
                shutdown=shutdown,
            ),
            **measured,
        )
        return summary, code

    def _verdict(self) -> tuple[Any, Any, int]:
        if self.error and self.directory.has_earlier_work:
            if self.directory.is_taken_over:
                # The codes of a refusal promise that nothing has changed.
                return "failed", "fault", ExitCode.FAULT
            if isinstance(self.error, ProbeRefused):
                # One bad node must not end days of work, so this exit code is one that is retried.
                return "failed", "refused", ExitCode.FAULT
        if self.error:
            return "failed", "fault" if self.error.exit_code == ExitCode.FAULT else "refused", self.error.exit_code
        if self.signal:
            return "interrupted", "signal", 128 + self.signal
        return "completed", "normal_completion", ExitCode.COMPLETED

    def _tell(self, summary: Summary) -> None:
        path = self.directory.path
        if summary.error:
            log.error("%s: %s", summary.error.reason, summary.error.message)
        elif self.signal and self.directory.can_be_resumed:
            log.info("stopped. To go on: mpstrain train --resume %s", shlex.quote(str(path)))
        elif self.signal:
            log.info("stopped before training began.")
        else:
            played = self.evaluation
            score = f"; its return is {played.mean_return:.1f} over {played.episodes} episodes" if played else ""
            if played and self.task_measures:
                own = None if self.score == played.mean_return else self.score
                score += f", with {describe_score(own, self.task_measures)}"
            if self.best_iteration not in (None, summary.completed_iterations):
                score += f". The policy of iteration {self.best_iteration} is better, and --best takes it"
            clock = summary.wall_clock
            pace = f" in {clock.seconds:,.0f} s, at {clock.steps_per_second:,.0f} steps/s all told" if clock else ""
            log.info("completed %d iterations%s%s. Results: %s", summary.completed_iterations, pace, score, path)


def failure_of(error: MpstrainError, directory: Path | None = None, needed_bytes: int = 0) -> Failure:
    """Returns the error as a record. `needed_bytes` is what the run's checkpoints take at most, if that is known."""
    codes = set(_system_errors(error))
    if directory is None or not directory.is_dir():
        is_full = bool(codes & {errno.ENOSPC, errno.EDQUOT})
        return Failure(reason=error.reason, message=error.message, disk_full=is_full or None)
    free = shutil.disk_usage(directory).free
    is_full = (
        errno.EDQUOT in codes
        # Where there is room for all that the run needs, some other disk was full.
        or (errno.ENOSPC in codes and free < needed_bytes)
        or (error.reason in _MAY_BE_THE_DISKS and free < _NO_ROOM_BYTES)
    )
    if not is_full:
        return Failure(reason=error.reason, message=error.message)
    room = "has reached its quota" if errno.EDQUOT in codes else f"is full, with {free:,} bytes free"
    need = f" The run's checkpoints need {needed_bytes:,} bytes ({needed_bytes / 2**30:,.2f} GiB) in all."
    message = f"the disk of {directory} {room}.{need if needed_bytes else ''} What failed: {error.message}"
    return Failure(reason=Reason.STORAGE_FAILED, message=message, disk_full=True)


def _system_errors(error: BaseException | None) -> Iterator[int | None]:
    while error:
        if isinstance(error, OSError):
            yield error.errno
        error = error.__context__
