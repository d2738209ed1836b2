"""A run tells what it measured in two records: the summary in its directory, and a small report for the operator.

In a pack's report each member is a row. Rows are JSON arrays, so that eight fit into a termination message.
"""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

# The checks are listed in the order in which the probe runs them.
Check = Literal["topology", "gpu", "daemon", "context", "attribute", "clients"]
# "unavailable" means that this driver or PID namespace cannot show the result. A check that never ran is absent.
CheckResult = Literal["passed", "failed", "unavailable"]
Count = Annotated[int, Field(ge=0, lt=2**63)]
GpuUuid = Annotated[str, Field(pattern=r"^[0-9A-F]{32}$")]

NOT_CAPTURABLE = "The task's `capturable` is False."

MAX_MEMBERS = 8
MEMBER_NAME_LENGTH = 32

MemberName = Annotated[str, Field(max_length=MEMBER_NAME_LENGTH, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]
# This is text and not the enum, because a newer trainer may know more reasons than its reader.
ReasonText = Annotated[str, Field(pattern=r"^[A-Z][A-Za-z0-9]{0,63}$")]
State = Literal["starting", "running", "completed", "interrupted", "failed"]

Outcome = Literal["completed", "interrupted", "failed"]

# A pod's containers share 12 KiB of termination messages, injected containers included.
REPORT_BYTES = 2000
# Eight members thus stay within the 4 KiB that one message may have.
_BYTES_FOR_A_MEMBER = 260
# A report holds at most so many warnings, each of at most so many characters, and so many measures.
MOST_WARNINGS, _WARNING_LENGTH, _MOST_MEASURES = 3, 240, 16

# With this metric, a task reports how often its simulator has lost contacts so far.
CONTACT_OVERFLOWS = "simulator/contact_overflows"

# A task's metrics under this prefix measure how well it is done. An evaluation gives their means too.
MEASURE_PREFIX = "task/"

# An evaluation cuts an episode off here, if the task does not say how long its episodes are.
MAX_EPISODE_STEPS = 10_000


class Record(BaseModel):
    """A record is data that is stored or sent. Unknown fields are skipped, so that a later release may add some."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)


class ProcessSharing(Record):
    configured: Literal["mps"] | None = Field(None, description="What the run asked for.")
    effective: Literal["mps"] | None = Field(None, description="What its processes were seen to use.")
    validated: bool = Field(False, description="Whether the probe passed.")
    learner_device: str | None = Field(None, description="The learner's torch device.")
    collector_device: str | None = Field(None, description="The collector's torch device.")
    learner_gpu_uuid: GpuUuid | None = Field(None, description="The GPU of the learner's context.")
    collector_gpu_uuid: GpuUuid | None = Field(None, description="The GPU of the collector's context.")
    control_pipe: str | None = Field(None, description="The daemon's control socket.")
    server_pid: Count | None = Field(None, description="The MPS server's PID.")
    learner_pid: Count | None = Field(None, description="The learner's PID, a client of that server.")
    collector_pid: Count | None = Field(None, description="The collector's PID, a client of that server.")
    daemon: str | None = Field(None, description="Which daemon answered. A diagnostic, with no fixed form.")
    checks: dict[Check, CheckResult] = Field({}, description="The result of each check that ran.")

    def remarks(self) -> str:
        """Describes the server and its clients for a message. It is meant for evidence that was validated."""
        clients = f"learner {self.learner_pid} and collector {self.collector_pid}"
        return f"server PID {self.server_pid} serves {clients} on GPU {self.learner_gpu_uuid}"


class ReplayIngress(Record):
    pipeline: str = Field(description="The replay pipeline.")
    published_sequence: Count = Field(description="Chunks that the collector wrote.")
    release_sequence: Count = Field(description="Chunks that the learner committed.")
    occupancy: Count = Field(description="Chunks written and not committed.")
    dropped_batches: Count = Field(description="Written chunks that a fault kept from being committed.")
    early_returns: Count = Field(description="Writes that a fault abandoned before they were published.")


class Shutdown(Record):
    classification: Literal["normal_completion", "signal", "refused", "fault"] = Field(description="How the run ended.")
    cleanup_errors: list[str] = Field([], description="What went wrong while it ended.")

    @classmethod
    def after(cls, state: str, cleanup_errors: list[str]) -> "Shutdown":
        """Serves where only a report's state is known, which does not tell a refusal from a fault."""
        if state == "completed":
            return cls(classification="normal_completion", cleanup_errors=cleanup_errors)
        return cls(classification="signal" if state == "interrupted" else "fault", cleanup_errors=cleanup_errors)


class HowItRan(Record):
    compiled: bool = False
    cuda_graph: bool = False
    fallback: str | None = Field(None, description="Why a faster way was passed over, or tried and left.")

    def remarks(self) -> str:
        return f"{'compiled' if self.compiled else 'eagerly'}, {'in a' if self.cuda_graph else 'with no'} CUDA graph"


class CollectorExecution(Record):
    actor: HowItRan = Field(HowItRan(), description="The exploration noise and the policy.")
    task: HowItRan = Field(HowItRan(), description="Physics, rewards, observations, the NaN guard and resets.")


class Execution(HowItRan):
    """Records how the learner's updates and the collector's steps really ran."""

    precision: Literal["float32", "bfloat16"] = "float32"
    collector: CollectorExecution | None = None


class RuntimeManifest(Record):
    schema_version: Literal[1] = 1
    cuda_process_sharing: ProcessSharing = ProcessSharing()
    replay_ingress: ReplayIngress | None = None
    execution: Execution | None = None
    shutdown: Shutdown | None = None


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
    score: float | None = Field(None, description="The last policy's score in the evaluation. Higher is better.")
    best_iteration: Count | None = Field(None, description="The policy that the evaluation found best.")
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
    measures: dict[str, float] | None = Field(None, description="The means of the task's own, in the evaluation.")
    warnings: list[str] | None = Field(None, description="The latest few.")
    error: Failure | None = None
    members: list[MemberRow] | None = Field(
        None, max_length=MAX_MEMBERS, description="With members, the rest is what they have in common, or their sum."
    )


class DaemonFailure(Failure):
    """Says why `mpstrain mps serve` or `run` could not provide a server."""

    kind: Literal["daemon-failure"]
    version: Literal[1]


def describe_score(score: float | None, measures: Mapping[str, float]) -> str:
    """With no measures, the score is the return, which is told anyway."""
    parts = ", ".join(f"{name} {value:.3g}" for name, value in measures.items())
    return parts if score is None or not parts else f"score {score:.3g} ({parts})"


def checkpoint_path(iteration: int) -> str:
    """Returns a checkpoint's place in its run directory, as reports and statuses give it."""
    return f"checkpoints/iteration-{iteration:09d}"


def saved_iteration(path: str | None) -> int | None:
    found = re.search(r"\d{1,18}$", path or "")
    return int(found[0]) if found else None


def encode(record: Report | DaemonFailure) -> bytes:
    """Returns the JSON of `record`, with its longest texts cut until it fits in REPORT_BYTES and its members' share."""
    rows = record.members if isinstance(record, Report) and record.members else []
    room = REPORT_BYTES + len(rows) * _BYTES_FOR_A_MEMBER
    document = record.model_dump(mode="json", exclude_none=True, exclude={"members", "warnings", "measures"})
    for limit in range(REPORT_BYTES, 0, -40):
        # The pack's own error repeats the first member's, so each row makes do with a part of that room.
        members = {"members": [_with_message_cut(row, limit // 4 - 10) for row in rows]} if rows else {}
        fitted = {name: _shortened(value, limit) for name, value in document.items()} | members
        if len(_json(fitted)) <= room:
            break
    return _json(_with_remarks(fitted, record, room) if isinstance(record, Report) else fitted)


def _with_remarks(document: dict[str, object], report: Report, room: int) -> dict[str, object]:
    """Warnings and measures get only the room that the evidence and the error leave. The summary has them all."""
    warnings = [_cut(text, _WARNING_LENGTH) for text in (report.warnings or [])[-MOST_WARNINGS:]]
    measures = {name: float(f"{value:.4g}") for name, value in list((report.measures or {}).items())[:_MOST_MEASURES]}
    while warnings or measures:
        whole = document | {name: part for name, part in (("measures", measures), ("warnings", warnings)) if part}
        if len(_json(whole)) <= room:
            return whole
        if warnings:
            del warnings[0]
        else:
            measures.popitem()
    return document


def _json(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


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
