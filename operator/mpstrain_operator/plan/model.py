"""Defines what the planner is given and what it returns, which is all that it shares with the controller.

Each change that it can ask for carries all that the controller needs to make it.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from mpstrain.api.spec import Spec
from mpstrain.api.status import HelperPlacement, Output, Status
from mpstrain_operator.objects import Object


@dataclass(frozen=True)
class CreateClaim:
    """Creates the claims and no Job, so that the user's files can be uploaded first."""

    resource: Object
    spec: Spec
    restored: Output | None


@dataclass(frozen=True)
class CreateJob:
    """Creates the Job, and the claims that it needs."""

    resource: Object
    spec: Spec
    # Where the results of a run that was restored from a backup already are.
    restored: Output | None


@dataclass(frozen=True)
class CreateRecallJob:
    """Creates a Job that trains nothing, and reports what the claim holds of a run whose record says it succeeded."""

    resource: Object
    spec: Spec
    restored: Output


@dataclass(frozen=True)
class PatchJob:
    """Sets these fields of the Job's spec, and these annotations. A value of None removes its field."""

    name: str
    uid: str
    spec: Object
    annotations: dict[str, str]


@dataclass(frozen=True)
class DeleteJob:
    """Deletes the Job, and with it its pods."""

    name: str
    uid: str


@dataclass(frozen=True)
class DeletePod:
    """Deletes one pod. The Job counts that as a failure, and makes the next."""

    name: str
    uid: str


# A creation is made before the status is planned, because the status records its outcome.
Creation = CreateClaim | CreateJob | CreateRecallJob
# An action is taken after the status is stored, because it may destroy the evidence for that status.
Action = PatchJob | DeleteJob | DeletePod


class Cause(NamedTuple):
    """Explains a phase or a condition, with a reason for programs and a message for people."""

    reason: str
    message: str = ""


class Refusal(NamedTuple):
    """Holds the API server's answer when it would not create one of the run's objects."""

    code: int
    message: str
    # Whether the answer lists faulty fields, as the API server's own validation does and a policy does not.
    names_fields: bool = False


@dataclass(frozen=True)
class Observed:
    """Holds all that is known about one run at the moment of planning."""

    resource: Object
    # The status that is stored on the resource, parsed.
    status: Status
    # The Job that has the run's name, whoever owns it.
    job: Object | None
    pods: list[Object]
    # The running trainer's latest answer, unchecked.
    live_report: bytes | None = None
    # The claim that the status names, if it exists.
    claim: Object | None = None
    # The warning events of the object that `Plan.waiting_on` named.
    warnings: tuple[Object, ...] = ()
    # Kueue's Workloads for the Job, which are read only while the run is queued.
    workloads: tuple[Object, ...] = ()
    # The namespace's LimitRanges, which are read only while the Job has warnings.
    limit_ranges: tuple[Object, ...] = ()
    # The node that `Plan.doubted_node` named.
    node: Object | None = None
    refusal: Refusal | None = None
    # The chart's limit on the time for which a pod holds a GPU before its trainer starts.
    gpu_start_seconds: int | None = None
    upload_placements: list[HelperPlacement] | None = None


@dataclass(frozen=True)
class Plan:
    """Holds the status that a run should have, at most one action, and what to look out for next."""

    status: Status
    action: Action | None = None
    # The Job, pod or claim whose warning events, or whose Workload, may say why the trainer has not started.
    waiting_on: Object | None = None
    # The name of a node that may be lost. Nodes are not watched, so it has to be read.
    doubted_node: str | None = None
    # The IP address of a trainer that can be asked for its report.
    report_address: str | None = None
    # When the plan will change even if nothing else does.
    wake_at: datetime | None = None
