"""Lists the changes that the planner can ask for. Each carries all that the controller needs to make it."""

from dataclasses import dataclass

from mpstrain.contract.resource.spec import Spec
from mpstrain.contract.resource.status import Output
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
Creation = CreateClaim | CreateJob
# An action is taken after the status is stored, because it may destroy the evidence for that status.
Action = PatchJob | DeleteJob | DeletePod
