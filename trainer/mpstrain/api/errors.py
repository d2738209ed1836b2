"""Lists every reason that an error, a summary or a condition can carry, and the errors that users see.

Each error has an exit code, which a Job's failure policy reads.
"""

from enum import IntEnum, StrEnum
from typing import SupportsFloat

from mpstrain.api.report import ProcessSharing


class Reason(StrEnum):
    # The user's input causes these.
    INVALID_CONFIG = "InvalidConfig"
    INVALID_TASK = "InvalidTask"
    INSUFFICIENT_MEMORY = "InsufficientMemory"
    RUN_DIRECTORY_BUSY = "RunDirectoryBusy"
    CONFIG_MISMATCH = "ConfigMismatch"
    CHECKPOINT_UNREADABLE = "CheckpointUnreadable"
    COMPILER_MISSING = "CompilerMissing"

    # The probe gives these, in the order of its checks.
    UNSUPPORTED_TOPOLOGY = "UnsupportedTopology"
    NO_GPU = "NoGpu"
    GPU_MISMATCH = "GpuMismatch"
    DRIVER_TOO_OLD = "DriverTooOld"
    UNSUPPORTED_GPU = "UnsupportedGpu"
    NO_LIVE_DAEMON = "NoLiveDaemon"
    AMBIGUOUS_DAEMON = "AmbiguousDaemon"
    CONTROL_PIPE_MISSING = "ControlPipeMissing"
    CONTROL_PIPE_DENIED = "ControlPipeDenied"
    DAEMON_UNREACHABLE = "DaemonUnreachable"
    DAEMON_OWNER_MISMATCH = "DaemonOwnerMismatch"
    SERVER_UNAVAILABLE = "ServerUnavailable"
    NOT_ATTACHED = "NotAttached"

    # The daemon's supervisor gives these.
    SIDECAR_SEES_NO_GPU = "SidecarSeesNoGpu"
    MPS_PROGRAMS_MISSING = "MpsProgramsMissing"
    DAEMON_FAILED = "DaemonFailed"

    # These arise in training.
    MPS_LOST = "MpsLost"
    COLLECTOR_DIED = "CollectorDied"
    COLLECTOR_FAILED = "CollectorFailed"
    LEARNER_FAILED = "LearnerFailed"
    STALL_DEADLINE = "StallDeadline"
    NON_FINITE = "NonFinite"
    CONTACTS_LOST = "ContactsLost"
    REWARDS_TOO_LARGE = "RewardsTooLarge"
    STORAGE_FAILED = "StorageFailed"
    EXPORT_FAILED = "ExportFailed"
    BENCHMARK_INVALID = "BenchmarkInvalid"

    # With these, the operator says why the trainer is not running.
    JOB_REFUSED = "JobRefused"
    NAME_TAKEN = "NameTaken"
    WAITING_FOR_CODE = "WaitingForCode"
    QUEUED = "Queued"
    WAITING_FOR_POD = "WaitingForPod"
    QUOTA_EXCEEDED = "QuotaExceeded"
    POD_SECURITY = "PodSecurity"
    POD_REFUSED = "PodRefused"
    UNSCHEDULABLE = "Unschedulable"
    POD_STARTING = "PodStarting"
    IMAGE_UNAVAILABLE = "ImageUnavailable"
    VOLUME_UNAVAILABLE = "VolumeUnavailable"
    GPU_UNAVAILABLE = "GpuUnavailable"
    CONTAINER_NOT_CREATED = "ContainerNotCreated"
    SIDECAR_STARTING = "SidecarStarting"
    BACKING_OFF = "BackingOff"
    NODE_LOST = "NodeLost"

    # With these, the operator warns of what has happened around a run.
    CLAIM_DELETED = "ClaimDeleted"
    CLAIM_LOST = "ClaimLost"
    RESULTS_LOST = "ResultsLost"
    PROGRESS_LOST = "ProgressLost"
    TRAINER_WARNED = "TrainerWarned"
    QUEUE_LABEL_IGNORED = "QueueLabelIgnored"

    # With these, the operator reports on suspension.
    SUSPENDING = "Suspending"
    SUSPENDED = "Suspended"
    NOT_SUSPENDED = "NotSuspended"
    MANAGED_BY_QUEUE = "ManagedByQueue"

    # With these, the operator reports on the evidence.
    NOT_REQUESTED = "NotRequested"
    NO_EVIDENCE = "NoEvidence"
    SERVER_READY = "ServerReady"
    VALIDATED = "Validated"
    INCONSISTENT_EVIDENCE = "InconsistentEvidence"
    INTACT = "Intact"
    SEQUENCE_MISMATCH = "SequenceMismatch"
    INGRESS_NOT_DRAINED = "IngressNotDrained"
    BATCHES_DROPPED = "BatchesDropped"
    EARLY_RETURNS = "EarlyReturns"
    CLEANUP_FAILED = "CleanupFailed"

    # With these, the operator says how a run goes and ends.
    JOB_CREATED = "JobCreated"
    RESTORED = "Restored"
    TRAINER_STARTED = "TrainerStarted"
    COMPLETED = "Completed"
    INVALID_SPEC = "InvalidSpec"
    EVIDENCE_LOST = "EvidenceLost"
    JOB_DELETED = "JobDeleted"
    JOB_FAILED = "JobFailed"
    START_DEADLINE_EXCEEDED = "StartDeadlineExceeded"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    OOM_KILLED = "OOMKilled"
    EVICTED = "Evicted"
    TRAINER_FAILED = "TrainerFailed"
    POD_FAILED = "PodFailed"

    # The kubectl plugin gives this one.
    KUBECTL_FAILED = "KubectlFailed"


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


def check_contacts(overflows: SupportsFloat | None) -> None:
    """Raises InputError if a simulator's count of the steps that lost contacts is not zero."""
    if overflows is not None and (count := float(overflows)) > 0:
        raise InputError(
            Reason.CONTACTS_LOST,
            f"MuJoCo Warp had no room for the contacts of {count:,.0f} steps, so parts passed through each other. "
            "Double env.max_contacts and env.max_constraints. A run can be resumed with other values of these.",
        )
