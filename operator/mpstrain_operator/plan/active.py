"""Defines what the policies share while a run is active, which is from its Job's creation until its end."""

from dataclasses import dataclass
from typing import NamedTuple

from mpstrain.contract.resource.status import Phase
from mpstrain_operator.objects import Object
from mpstrain_operator.plan.model import Cause, Observed
from mpstrain_operator.plan.pods import Pod


@dataclass(frozen=True)
class ActiveRun:
    """Holds the objects of a run that has its Job and has not ended."""

    observed: Observed
    job: Object
    # The pod that the status describes, unless that pod has finished.
    pod: Pod | None

    @property
    def resource(self) -> Object:
        return self.observed.resource

    @property
    def has_any_pod(self) -> bool:
        """Whether a pod may still hold the GPU. The Job can count one that the cache has not seen yet."""
        counts = self.job.get("status", {})
        return bool(self.pod or counts.get("active") or counts.get("terminating"))


class PhaseChoice(NamedTuple):
    """Holds a phase policy's answer."""

    phase: Phase
    cause: Cause
    # The Job, pod or claim whose warning events, or whose Workload, may give a better cause.
    waiting_on: Object | None = None
