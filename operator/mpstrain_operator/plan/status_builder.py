"""Defines what the policies work on: the status that is being built, and the objects of a run that is active."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from mpstrain.api.errors import Reason
from mpstrain.api.status import Condition, ConditionType, Phase, Status, Truth
from mpstrain_operator.objects import Object
from mpstrain_operator.plan.model import Cause, Observed
from mpstrain_operator.plan.pods import Pod

_MAX_MESSAGE_LENGTH = 2048


class NewCondition(NamedTuple):
    """Holds a condition until `StatusBuilder.finish` gives it a transition time."""

    status: Truth
    reason: str
    message: str


class StatusBuilder:
    """Holds a status while it is being worked out. Its conditions are kept apart until `finish`."""

    def __init__(self, stored: Status, generation: int, now: datetime) -> None:
        # Kubernetes keeps times in whole seconds.
        self.now = now.replace(microsecond=0)
        self.stored = stored
        self.status = stored
        self._conditions = {old.type: NewCondition(old.status, old.reason, old.message) for old in stored.conditions}
        self.update(observed_generation=generation)

    def update(self, **fields: Any) -> None:
        self.status = self.status.model_copy(update=fields)

    def condition(self, condition_type: ConditionType) -> NewCondition:
        return self._conditions.get(condition_type, NewCondition("Unknown", "", ""))

    def set_condition(self, condition_type: ConditionType, holds: bool | None, reason: str, message: str = "") -> None:
        """Sets a condition to True or False, or to Unknown if `holds` is None."""
        status: Truth = "Unknown" if holds is None else "True" if holds else "False"
        self._conditions[condition_type] = NewCondition(status, str(reason), message[:_MAX_MESSAGE_LENGTH])

    def put_condition(self, condition_type: ConditionType, condition: NewCondition) -> None:
        self.set_condition(condition_type, {"True": True, "False": False}.get(condition.status), *condition[1:])

    def set_warning(self, condition_type: ConditionType, cause: Cause | None) -> None:
        """Sets a condition that is False while it has a cause, and absent otherwise."""
        if cause:
            self.set_condition(condition_type, False, *cause)
        else:
            self._conditions.pop(condition_type, None)

    def warning(self, condition_type: ConditionType) -> Cause | None:
        found = self.condition(condition_type)
        return Cause(found.reason, found.message) if found.status == "False" else None

    def set_phase(self, phase: Phase, cause: Cause) -> None:
        """Sets the phase, and the conditions and the members' phases that only restate it."""
        self.update(phase=phase, reason=str(cause.reason), message=cause.message[:_MAX_MESSAGE_LENGTH])
        for condition_type, holds in (
            (ConditionType.COMPLETE, phase == Phase.SUCCEEDED),
            (ConditionType.FAILED, phase == Phase.FAILED),
            (ConditionType.STALLED, phase == Phase.FAILED),
            (ConditionType.RECONCILING, phase in (Phase.PENDING, Phase.QUEUED, Phase.RUNNING)),
        ):
            self.set_condition(condition_type, holds, *(cause if holds else Cause(phase)))
        if self.status.members and phase != Phase.RUNNING:
            following = {"phase": phase, "reason": str(cause.reason) if phase == Phase.FAILED else None}
            self.update(
                members=[
                    member if member.phase in (Phase.SUCCEEDED, Phase.FAILED) else member.model_copy(update=following)
                    for member in self.status.members
                ]
            )
        if self.status.final:
            self.update(completion_time=self.status.completion_time or self.now)
            self.set_condition(ConditionType.SUSPENDED, False, Reason.NOT_SUSPENDED)
            if self.status.start_time:
                self.set_condition(ConditionType.STARTED, True, Reason.TRAINER_STARTED)
            elif phase == Phase.FAILED:
                self.set_condition(ConditionType.STARTED, False, *cause)

    def finish(self) -> Status:
        """Returns the status. A condition keeps its transition time unless its own status has changed."""
        transition_times = {(old.type, old.status): old.last_transition_time for old in self.stored.conditions}
        conditions = [
            Condition(
                type=condition_type,
                status=status,
                reason=reason,
                message=message,
                last_transition_time=transition_times.get((condition_type, status), self.now),
                observed_generation=self.status.observed_generation,
            )
            for condition_type, (status, reason, message) in self._conditions.items()
        ]
        return self.status.model_copy(update={"conditions": conditions})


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
