"""What goes into a plan, and what comes out."""

from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from mpstrain.contract.resource.status import Status
from mpstrain_operator.objects import Object

# Set by the cache on a pod that was deleted, whose last state it keeps.
GONE = "gone"


class Why(NamedTuple):
    reason: str
    message: str


class Refusal(NamedTuple):
    """The API server's answer when the run's objects were last being created."""

    code: int
    message: str


@dataclass(frozen=True)
class Observed:
    run: Object
    # The Job with the run's name, whoever owns it.
    job: Object | None
    pods: list[Object]
    # What the running trainer has just answered.
    report: bytes | None = None
    # Warning events about the object that `Plan.explain` named.
    warnings: tuple[Object, ...] = ()
    refusal: Refusal | None = None


class Write(Enum):
    CREATE_CLAIM = auto()
    CREATE_JOB = auto()
    PATCH_JOB = auto()
    DELETE_JOB = auto()
    DELETE_POD = auto()


@dataclass(frozen=True)
class Plan:
    status: Status
    # Creation comes before the status is stored, and everything else after.
    write: Write | None = None
    patch: Object | None = None
    # The UID of an object whose events would say why the run is waiting.
    explain: str | None = None
    # The address of a trainer that can be asked for its report.
    pull_from: str | None = None
    wake_at: datetime | None = None
