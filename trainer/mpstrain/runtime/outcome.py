"""How an attempt ended, told three ways: the summary, the last report and the exit code."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mpstrain.contract.report.errors import ExitCode, MpstrainError, ProbeRefused
from mpstrain.contract.report.evidence import Execution, ProcessSharing, ReplayIngress, RuntimeManifest, Shutdown
from mpstrain.contract.report.records import Evaluation, Failure, Summary
from mpstrain.host.files import write_atomically
from mpstrain.results import run_files
from mpstrain.runtime.reporter import Reporter

log = logging.getLogger(__name__)


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.seen: list[str] = []
        logging.getLogger("mpstrain").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.seen.append(record.getMessage())


@dataclass
class Outcome:
    path: Path
    reporter: Reporter
    evidence: ProcessSharing
    error: MpstrainError | None = None
    signal: int | None = None
    ingress: ReplayIngress | None = None
    execution: Execution | None = None
    evaluation: Evaluation | None = None
    # More fields of the summary. Empty if training never began.
    facts: dict[str, Any] = field(default_factory=dict)
    cleanup_errors: list[str] = field(default_factory=list)
    _warnings: _Warnings = field(default_factory=_Warnings)

    def publish(self) -> int:
        """Returns the exit code."""
        has_work = bool(run_files.checkpoints(self.path))
        status, classification, code = self._verdict(has_work)
        failure = self.error and Failure(reason=self.error.reason, message=self.error.message)
        shutdown = Shutdown(classification=classification, cleanup_errors=self.cleanup_errors)
        summary = Summary(
            status=status,
            policy_sha256=self.reporter.report.policy_sha256,
            evaluation=self.evaluation,
            warnings=tuple(self._warnings.seen),
            error=failure,
            runtime_manifest=RuntimeManifest(
                cuda_process_sharing=self.evidence,
                replay_ingress=self.ingress,
                execution=self.execution,
                shutdown=shutdown,
            ),
            **self.facts,
        )
        logging.getLogger("mpstrain").removeHandler(self._warnings)
        self._write(summary, keep_old=has_work and not self.facts)
        self.reporter.update(
            state=status,
            error=failure,
            shutdown=shutdown,
            evaluation=self.evaluation,
            replay_ingress=self.ingress,
            cuda_process_sharing=self.evidence,
        )
        self._tell(summary)
        return code

    def _verdict(self, has_work: bool) -> tuple[Any, Any, int]:
        if isinstance(self.error, ProbeRefused) and has_work:
            # One bad node must not end days of work, so this exit code is one that is retried.
            return "failed", "refused", ExitCode.FAULT
        if self.error:
            return "failed", "fault" if self.error.exit_code == ExitCode.FAULT else "refused", self.error.exit_code
        if self.signal:
            return "interrupted", "signal", 128 + self.signal
        return "completed", "normal_completion", ExitCode.COMPLETED

    def _write(self, summary: Summary, *, keep_old: bool) -> None:
        path = self.path / run_files.SUMMARY
        try:
            # An attempt that never began must not wipe out the evidence of the one that did the work.
            if keep_old and path.exists() and run_files.read(Summary, path).completed_iterations:
                path.replace(self.path / run_files.EARLIER_SUMMARY)
        except (OSError, MpstrainError):
            pass
        try:
            write_atomically(path, summary.model_dump_json(indent=2).encode())
        except OSError as error:
            log.warning("could not write %s: %s.", path, error.strerror)

    def _tell(self, summary: Summary) -> None:
        if self.error:
            log.error("%s", self.error)
        elif self.signal:
            log.info("stopped. To go on, run the same command with training.log_dir=%s", self.path)
        else:
            played = self.evaluation
            score = f"; it scores {played.mean_return:.1f} over {played.episodes} episodes" if played else ""
            clock = summary.wall_clock
            pace = f" in {clock.seconds:,.0f} s, at {clock.steps_per_second:,.0f} steps/s all told" if clock else ""
            log.info("completed %d iterations%s%s. Results: %s", summary.completed_iterations, pace, score, self.path)
