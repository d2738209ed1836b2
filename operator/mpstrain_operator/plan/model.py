"""Defines what the planner is given and what it returns, which is all that it shares with the controller."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from mpstrain.contract.resource.status import HelperPlacement, Status
from mpstrain_operator.objects import Object
from mpstrain_operator.plan.actions import Action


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
