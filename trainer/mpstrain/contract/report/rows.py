"""Defines a member's row in its pack's report. Rows are JSON arrays, so that eight fit into a termination message."""

from typing import Annotated, Literal, NamedTuple

from pydantic import Field, FiniteFloat

from mpstrain.contract.report.evidence import Count

MAX_MEMBERS = 8
MEMBER_NAME_LENGTH = 32

MemberName = Annotated[str, Field(max_length=MEMBER_NAME_LENGTH, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
# This is text and not the enum, because a newer trainer may know more reasons than its reader.
ReasonText = Annotated[str, Field(pattern=r"^[A-Z][A-Za-z0-9]{0,63}$")]
State = Literal["starting", "running", "completed", "interrupted", "failed"]


class ProofCells(NamedTuple):
    validated: bool
    # Each check, in the probe's order, has the first letter of its result, or a dash if it never ran.
    checks: Annotated[str, Field(pattern=r"^[pfu-]{6}$")]
    # Whether both contexts were on the GPU that the report names, or, in an earlier attempt, on one GPU.
    on_the_gpu: bool
    server_pid: Count | None
    learner_pid: Count | None
    collector_pid: Count | None


class MemberRow(NamedTuple):
    name: MemberName
    state: State
    # A member that an earlier attempt finished is not started again, and its row comes from its summary.
    is_from_earlier: bool
    # These are the reason and the message.
    error: tuple[ReasonText, str] | None
    proof: ProofCells | None
    # These three hold the numbers of Progress, Evaluation and ReplayIngress, in the order of their fields.
    progress: tuple[Count, Count, Count, FiniteFloat | None, FiniteFloat | None, Count | None] | None
    evaluation: tuple[Count, FiniteFloat, FiniteFloat, FiniteFloat] | None
    replay: tuple[Count, Count, Count, Count, Count] | None
    # This is None until the member has shut down.
    cleanup_errors: Count | None
    first_iteration: Count | None
    checkpoint_iteration: Count | None
    policy_sha256: str | None
