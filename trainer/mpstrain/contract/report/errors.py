"""Defines the errors that users see, and the exit code of each. A Job's failure policy reads those codes."""

from enum import IntEnum

from mpstrain.contract.report.evidence import ProcessSharing
from mpstrain.contract.report.reasons import Reason


class ExitCode(IntEnum):
    COMPLETED = 0
    FAULT = 1
    BAD_INPUT = 2
    PROBE_REFUSED = 3
    SIGINT = 130
    SIGTERM = 143


class MpstrainError(Exception):
    """This is a failure with a named reason. Its message says what was found, what was needed and what to do."""

    exit_code = ExitCode.FAULT

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


class InputError(MpstrainError):
    """The user must change something: trying again cannot help."""

    exit_code = ExitCode.BAD_INPUT


class ProbeRefused(MpstrainError):
    """MPS was asked for and could not be proven. `evidence` is what the probe had seen by then."""

    exit_code = ExitCode.PROBE_REFUSED

    def __init__(self, reason: Reason, message: str, evidence: ProcessSharing | None = None) -> None:
        super().__init__(reason, message)
        self.evidence = evidence or ProcessSharing(configured="mps")
