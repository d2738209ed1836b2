"""A status while it is being worked out."""

from datetime import datetime
from typing import Any

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import Condition, ConditionType, Phase, Status, Truth
from mpstrain_operator.plan.model import Why

_MAX_MESSAGE = 2048


class Draft:
    def __init__(self, stored: Status, generation: int, now: datetime) -> None:
        self.now = now.replace(microsecond=0)
        self.status = stored
        self._stored = stored
        self._verdicts: dict[str, tuple[Truth, str, str]] = {
            found.type: (found.status, found.reason, found.message) for found in stored.conditions
        }
        self.set(observed_generation=generation)

    def set(self, **fields: Any) -> None:
        self.status = self.status.model_copy(update=fields)

    def judge(self, kind: ConditionType, truth: bool | None, reason: str, message: str = "") -> None:
        word: Truth = "Unknown" if truth is None else "True" if truth else "False"
        self._verdicts[kind] = word, str(reason), message[:_MAX_MESSAGE]

    def verdict(self, kind: ConditionType) -> tuple[Truth, str, str]:
        return self._verdicts.get(kind, ("Unknown", "", ""))

    def holds(self, kind: ConditionType) -> bool:
        return self.verdict(kind)[0] == "True"

    def enter(self, phase: Phase, why: Why) -> None:
        """Sets the phase, and the conditions that only restate it."""
        self.set(phase=phase, reason=str(why.reason), message=why.message[:_MAX_MESSAGE])
        for kind, truth in (
            (ConditionType.COMPLETE, phase == Phase.SUCCEEDED),
            (ConditionType.FAILED, phase == Phase.FAILED),
            (ConditionType.STALLED, phase == Phase.FAILED),
            (ConditionType.RECONCILING, phase in (Phase.PENDING, Phase.QUEUED, Phase.RUNNING)),
        ):
            self.judge(kind, truth, *(why if truth else (phase, "")))
        if self.status.final:
            self.set(completion_time=self.now)
            self.judge(ConditionType.SUSPENDED, False, Reason.NOT_SUSPENDED)
            if self.status.start_time:
                self.judge(ConditionType.STARTED, True, Reason.TRAINER_STARTED)
            elif phase == Phase.FAILED:
                self.judge(ConditionType.STARTED, False, *why)

    def done(self) -> Status:
        conditions = []
        for kind, (truth, reason, message) in self._verdicts.items():
            before = next((c for c in self._stored.conditions if c.type == kind and c.status == truth), None)
            conditions.append(
                Condition(
                    type=kind,
                    status=truth,
                    reason=reason,
                    message=message,
                    last_transition_time=before.last_transition_time if before else self.now,
                    observed_generation=self.status.observed_generation,
                )
            )
        return self.status.model_copy(update={"conditions": conditions})
