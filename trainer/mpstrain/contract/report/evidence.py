"""These blocks of the runtime manifest hold what a run measured about itself."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

# The checks are listed in the order in which the probe runs them.
Check = Literal["topology", "gpu", "daemon", "context", "attribute", "clients"]
# "unavailable" means that this driver or PID namespace cannot show the result. A check that never ran is absent.
CheckResult = Literal["passed", "failed", "unavailable"]
Count = Annotated[int, Field(ge=0, lt=2**63)]
GpuUuid = Annotated[str, Field(pattern=r"^[0-9A-F]{32}$")]

NOT_CAPTURABLE = "The task's `capturable` is False."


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
