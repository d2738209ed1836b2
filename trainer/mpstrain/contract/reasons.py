"""Every reason that an error, a summary or a condition can carry."""

from enum import StrEnum


class Reason(StrEnum):
    # Input
    INVALID_CONFIG = "InvalidConfig"
    INVALID_TASK = "InvalidTask"
    INSUFFICIENT_MEMORY = "InsufficientMemory"
    RUN_DIRECTORY_BUSY = "RunDirectoryBusy"
    CONFIG_MISMATCH = "ConfigMismatch"
    CHECKPOINT_UNREADABLE = "CheckpointUnreadable"

    # The probe, in its order
    UNSUPPORTED_TOPOLOGY = "UnsupportedTopology"
    NO_GPU = "NoGpu"
    GPU_MISMATCH = "GpuMismatch"
    DRIVER_TOO_OLD = "DriverTooOld"
    NO_LIVE_DAEMON = "NoLiveDaemon"
    AMBIGUOUS_DAEMON = "AmbiguousDaemon"
    CONTROL_PIPE_MISSING = "ControlPipeMissing"
    CONTROL_PIPE_DENIED = "ControlPipeDenied"
    DAEMON_UNREACHABLE = "DaemonUnreachable"
    DAEMON_OWNER_MISMATCH = "DaemonOwnerMismatch"
    SERVER_UNAVAILABLE = "ServerUnavailable"
    NOT_ATTACHED = "NotAttached"

    # The daemon's supervisor
    SIDECAR_SEES_NO_GPU = "SidecarSeesNoGpu"
    MPS_PROGRAMS_MISSING = "MpsProgramsMissing"
    DAEMON_FAILED = "DaemonFailed"

    # Training
    MPS_LOST = "MpsLost"
    COLLECTOR_DIED = "CollectorDied"
    COLLECTOR_FAILED = "CollectorFailed"
    LEARNER_FAILED = "LearnerFailed"
    STALL_DEADLINE = "StallDeadline"
    NON_FINITE = "NonFinite"
    STORAGE_FAILED = "StorageFailed"
    EXPORT_FAILED = "ExportFailed"
