"""The status of a CudaMpsTraining holds what the operator has stored about a run."""

from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from mpstrain.api.report import Count, Evaluation, ProcessSharing, Progress, Record, ReplayIngress, Shutdown

_CAMEL = ConfigDict(alias_generator=to_camel, populate_by_name=True)

Allocation = Literal["dra", "devicePlugin", "inContainer"]
Truth = Literal["True", "False", "Unknown"]


class Phase(StrEnum):
    PENDING = "Pending"
    QUEUED = "Queued"
    RUNNING = "Running"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class ConditionType(StrEnum):
    STARTED = "Started"
    MPS_DAEMON_READY = "MpsDaemonReady"
    MPS_VALIDATED = "MpsValidated"
    REPLAY_INTACT = "ReplayIntact"
    SUSPENDED = "Suspended"
    # These two appear only when they are False.
    STORAGE_INTACT = "StorageIntact"
    QUEUE_LABEL_APPLIED = "QueueLabelApplied"
    COMPLETE = "Complete"
    FAILED = "Failed"
    RECONCILING = "Reconciling"
    STALLED = "Stalled"


class Stored(Record):
    model_config = _CAMEL

    def manifest(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Condition(Stored):
    type: str = Field(description="What the condition is about.")
    status: Truth = Field(description="Unknown means that there is no evidence.")
    reason: str = Field(description="The cause, in one word.")
    message: str = Field("", description="The cause, and what to do.")
    last_transition_time: datetime = Field(description="When status last changed.")
    observed_generation: Count | None = Field(None, description="The generation that it was judged for.")


class StoredSharing(ProcessSharing):
    model_config = _CAMEL


class StoredReplay(ReplayIngress):
    model_config = _CAMEL


class StoredShutdown(Shutdown):
    model_config = _CAMEL


class StoredEvaluation(Evaluation):
    model_config = _CAMEL


class StoredProgress(Progress):
    model_config = _CAMEL

    summary: str = Field("", description="Iterations done and asked for, as kubectl shows them.")

    @classmethod
    def of(cls, progress: Progress) -> "StoredProgress":
        return cls(**dict(progress), summary=f"{progress.iteration}/{progress.total}")


class Evidence(Stored):
    pod_uid: str = Field(description="The pod that reported all of this.")
    cuda_process_sharing: StoredSharing | None = Field(None, description="What the probe measured.")
    replay: StoredReplay | None = Field(None, description="The counters between collector and learner.")
    shutdown: StoredShutdown | None = Field(None, description="How the trainer ended.")


class Access(Stored):
    image: str = Field(description="An image with Python that this cluster can pull.")
    image_pull_secrets: list[str] = Field([], description="The Secrets to pull it with.")
    run_as_user: Count | None = Field(None, description="The UID that owns the results. Unset: the cluster assigns it.")
    fs_group: Count | None = Field(None, description="The group that owns them. Unset: the cluster assigns it.")


class HelperPlacement(Stored):
    node_selector: dict[str, str] = Field({}, description="As on a pod.")
    tolerations: list[dict[str, Any]] = Field([], description="As on a pod.")
    affinity: dict[str, Any] | None = Field(None, description="As on a pod.")
    resource_claims: list[dict[str, Any]] | None = Field(None, description="As on a pod.")
    resources: dict[str, Any] | None = Field(None, description="As on a container. Unset: the helper's own few.")


class Output(Stored):
    claim_name: str | None = Field(None, description="The claim with the results. Unset if ephemeral.")
    path: str = Field(description="The run directory on it.")
    last_checkpoint: str | None = Field(None, description="The newest checkpoint, below that directory.")
    policy_sha256: str | None = Field(None, description="The hash of the actor's final weights.")
    access: Access | None = Field(None, description="How `kubectl mpstrain` reaches the claim.")


class JobRef(Stored):
    name: str = Field(description="The Job's name.")
    uid: str = Field(description="Its UID. A run never gets a second Job.")


class PodRef(Stored):
    name: str = Field(description="The pod's name.")
    uid: str = Field(description="Its UID.")
    creation_time: datetime = Field(description="When it was made.")
    node: str | None = Field(None, description="Its node.")
    exit_code: int | None = Field(None, description="The trainer's exit code, once it has ended.")


class LastFailure(Stored):
    reason: str = Field(description="The cause, in one word.")
    message: str = Field(description="The cause, and what to do.")
    pod: str = Field(description="The pod that failed.")


class Usage(Stored):
    gpu_seconds: Count = Field(0, description="The time for which the run's pods held a GPU, from their scheduling on.")
    counted_until: datetime | None = Field(None, description="The moment up to which that time is counted.")
    held_since: datetime | None = Field(None, description="When the present pod got its GPU. Unset: none is held.")


class StartWait(Stored):
    earlier_seconds: Count = Field(0, description="How long it waited before it was last suspended or requeued.")
    since: datetime | None = Field(None, description="When its present wait began. Unset: it is suspended or queued.")


class MemberStatus(Stored):
    name: str = Field(description="The member's name, and its folder in the run directory.")
    phase: Phase = Field(Phase.PENDING, description="Where it stands. A failed one is tried again with its pod.")
    reason: str | None = Field(None, description="Why it failed, in one word.")
    message: str | None = Field(None, description="Why, shortened. Its log has all of it.")
    progress: StoredProgress | None = Field(None, description="Its last reported progress.")
    evaluation: StoredEvaluation | None = Field(None, description="How its final policy played.")
    last_checkpoint: str | None = Field(None, description="Its newest checkpoint, below its folder.")
    policy_sha256: str | None = Field(None, description="The hash of its actor's final weights.")
    learner_pid: Count | None = Field(None, description="Its learner's PID, a client of the MPS server.")
    collector_pid: Count | None = Field(None, description="Its collector's PID, a client of the MPS server.")


class Status(Stored):
    phase: Phase | None = Field(None, description="Where the run stands. The last two are final.")
    reason: str | None = Field(None, description="Why, in one word.")
    message: str | None = Field(None, description="Why, in full.")
    observed_generation: int | None = Field(
        None, ge=-1, description="The generation that this describes. -1: none yet."
    )
    conditions: list[Condition] = Field([], description="Each verdict, with its cause.")
    progress: StoredProgress | None = Field(None, description="The last reported progress, summed over members.")
    members: list[MemberStatus] | None = Field(None, description="How each of the spec's members stands.")
    evidence: Evidence | None = Field(None, description="The trainer's last reported measurements.")
    evaluation: StoredEvaluation | None = Field(None, description="How the final policy played.")
    measures: dict[str, float] | None = Field(None, description="The task's own measures of that play.")
    warnings: list[str] | None = Field(None, description="The trainer's latest warnings, shortened. Its log has all.")
    output: Output | None = Field(None, description="Where the results are.")
    upload_placements: list[HelperPlacement] | None = Field(
        None, description="While files are awaited: where the pod that uploads them may go, best first."
    )
    process_sharing: Literal["mps", "none"] | None = Field(None, description="What the Job was built for.")
    allocation: Allocation | None = Field(None, description="How the pod gets its GPU.")
    job: JobRef | None = Field(None, description="The run's one Job.")
    pod: PodRef | None = Field(None, description="The pod that runs, or else the last.")
    attempts: Count = Field(0, description="Pods seen, those after an eviction or a resume included.")
    retries: Count = Field(0, description="Replacements counted against backoffLimit.")
    last_failure: LastFailure | None = Field(None, description="The newest fault, even if it was retried.")
    usage: Usage | None = Field(None, description="What the run has cost. Unset until it has had a GPU.")
    start_wait: StartWait | None = Field(None, description="The time that counts against startDeadlineSeconds.")
    resource_uid: str | None = Field(None, description="The UID of the resource for which this status was written.")
    restore_time: datetime | None = Field(None, description="When the run was restored from a backup, if it was.")
    last_progress_time: datetime | None = Field(None, description="When the progress was last seen to change.")
    start_time: datetime | None = Field(None, description="When the trainer first started.")
    validation_time: datetime | None = Field(None, description="When MPS was first seen to be validated.")
    completion_time: datetime | None = Field(None, description="When the run was seen to have ended.")

    @property
    def final(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def checkpoints(self) -> dict[str, str]:
        """The newest checkpoint of each member that has one. A run that has no members is named ""."""
        newest = {member.name: member.last_checkpoint for member in self.members or ()}
        newest[""] = self.output.last_checkpoint if self.output else None
        return {name: path for name, path in newest.items() if path}

    def condition(self, kind: ConditionType) -> Condition | None:
        return next((found for found in self.conditions if found.type == kind), None)
