"""A run reports to the outside in two records: the summary in its directory, and a small report for the operator."""

import json
import re
from typing import Literal

from pydantic import Field

from mpstrain.contract.report.evidence import (
    Count,
    ProcessSharing,
    Record,
    ReplayIngress,
    RuntimeManifest,
    Shutdown,
)
from mpstrain.contract.report.rows import MAX_MEMBERS, MemberRow, ReasonText, State

Outcome = Literal["completed", "interrupted", "failed"]

# A pod's containers share 12 KiB of termination messages, injected containers included.
REPORT_BYTES = 2000
# Eight members thus stay within the 4 KiB that one message may have.
_BYTES_FOR_A_MEMBER = 260

# With this metric, a task reports how often its simulator has lost contacts so far.
CONTACT_OVERFLOWS = "simulator/contact_overflows"

# A task's metrics under this prefix measure how well it is done. An evaluation gives their means too.
MEASURE_PREFIX = "task/"

# An evaluation cuts an episode off here, if the task does not say how long its episodes are.
MAX_EPISODE_STEPS = 10_000


class Failure(Record):
    reason: ReasonText
    message: str
    disk_full: bool | None = Field(None, description="True if another attempt on the same disk would fail alike.")


class Progress(Record):
    iteration: Count = Field(description="Iterations done.")
    total: Count = Field(description="Iterations asked for.")
    env_steps: Count = Field(description="Environment steps done.")
    steps_per_second: float | None = Field(None, description="Recent environment steps a second.")
    mean_return: float | None = Field(None, description="Mean return of recent episodes.")
    seconds_left: Count | None = Field(None, description="Estimated time to the end.")

    def remarks(self) -> str:
        parts = (
            self.steps_per_second is not None and f"{self.steps_per_second:,.0f} steps/s",
            self.mean_return is not None and f"return {self.mean_return:.1f}",
            self.seconds_left and f"{self.seconds_left // 60}:{self.seconds_left % 60:02} left",
        )
        return "  ".join(part for part in parts if isinstance(part, str))


class Evaluation(Record):
    episodes: Count = Field(description="Episodes played, without exploration noise.")
    mean_return: float = Field(description="Their mean return.")
    std_return: float = Field(description="The standard deviation of their returns.")
    mean_length: float = Field(description="Their mean length in steps.")


class WallClock(Record):
    """These times cover the latest attempt, from its start to its summary."""

    seconds: float
    start_up_seconds: float = Field(description="Until the first iteration: imports, the probe, compiling.")
    checkpoint_seconds: float = Field(description="How long the run stood still for checkpoints.")
    steps_per_second: float = Field(description="The attempt's environment steps, over all of its seconds.")


class Summary(Record):
    """The summary says how a run ended. It is stored as `run_summary.json`."""

    schema_version: Literal[1] = 1
    status: Outcome
    completed_iterations: Count = 0
    total_env_steps: Count = 0
    final_mean_reward: float | None = None
    policy_sha256: str | None = None
    resumed_from_iteration: Count | None = None
    replay_refilled: bool = Field(False, description="Whether it resumed from a checkpoint that had no replay.")
    dropped_transitions: Count = 0
    contact_overflows: Count | None = Field(None, description="Steps of one world that lost contacts, on mjwarp.")
    wall_clock: WallClock | None = None
    evaluation: Evaluation | None = None
    task_measures: dict[str, float] = Field({}, description="The means of the task's own measures in the evaluation.")
    warnings: tuple[str, ...] = ()
    error: Failure | None = None
    runtime_manifest: RuntimeManifest = RuntimeManifest()


class Report(Record):
    """The report holds the live state of `train` or `probe`. Fields that are null are left out of its JSON."""

    kind: Literal["report"]
    version: Literal[1]
    id: str = ""
    state: State = "starting"
    progress: Progress | None = None
    first_iteration: Count | None = Field(None, description="The iterations that were done when this attempt began.")
    cuda_process_sharing: ProcessSharing | None = None
    replay_ingress: ReplayIngress | None = None
    shutdown: Shutdown | None = None
    last_checkpoint: str | None = Field(None, description="Relative to the run directory.")
    policy_sha256: str | None = None
    evaluation: Evaluation | None = None
    error: Failure | None = None
    members: list[MemberRow] | None = Field(
        None, max_length=MAX_MEMBERS, description="With members, the rest is what they have in common, or their sum."
    )


class DaemonFailure(Failure):
    """Says why `mpstrain mps serve`, `pin` or `run` could not provide a server."""

    kind: Literal["daemon-failure"]
    version: Literal[1]


def checkpoint_path(iteration: int) -> str:
    """Returns a checkpoint's place in its run directory, as reports and statuses give it."""
    return f"checkpoints/iteration-{iteration:09d}"


def saved_iteration(path: str | None) -> int | None:
    found = re.search(r"\d{1,18}$", path or "")
    return int(found[0]) if found else None


def encode(record: Report | DaemonFailure) -> bytes:
    """Returns the JSON of `record`, with its longest texts cut until it fits in REPORT_BYTES and its members' share."""
    document = record.model_dump(mode="json", exclude_none=True, exclude={"members"})
    rows = record.members if isinstance(record, Report) and record.members else []
    for limit in range(REPORT_BYTES, 0, -40):
        # The pack's own error repeats the first member's, so each row makes do with a part of that room.
        members = {"members": [_with_message_cut(row, limit // 4 - 10) for row in rows]} if rows else {}
        shortened = {name: _shortened(value, limit) for name, value in document.items()}
        data = json.dumps(shortened | members, separators=(",", ":")).encode()
        if len(data) <= REPORT_BYTES + len(rows) * _BYTES_FOR_A_MEMBER:
            break
    return data


def _with_message_cut(row: MemberRow, limit: int) -> MemberRow:
    return row._replace(error=row.error and (row.error[0], _cut(row.error[1], limit) if limit > 5 else ""))


def _shortened(value: object, limit: int) -> object:
    if isinstance(value, dict):
        return {key: _shortened(item, limit) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item, limit) for item in value[:3]]
    if not isinstance(value, str):
        return value
    # Only free text is ever cut: hashes, names and IDs are plain and have at most 64 characters.
    return _cut(value, max(limit, 66))


def _cut(value: str, limit: int) -> str:
    keep = limit
    text = value
    while len(json.dumps(text)) > limit:
        keep = keep * 7 // 8
        # The cause tends to open a message and the fix to close it.
        text = f"{value[: keep * 2 // 3]}...{value[len(value) - keep // 3 :]}"
    return text
