"""Announces a run's transitions as Kubernetes events, for `kubectl describe` and for alerts.

An event only repeats what the status already holds, so losing one is harmless, and posting one never delays a pass.
"""

import asyncio
import contextlib
import logging
from collections.abc import Sized
from datetime import datetime
from typing import Literal, NamedTuple

from mpstrain.api.errors import Reason
from mpstrain.api.spec import API_VERSION, KIND
from mpstrain.api.status import ConditionType, Phase, Status
from mpstrain_operator.controller.api import Api
from mpstrain_operator.objects import EVENTS, Object

log = logging.getLogger(__name__)

_MAX_PENDING = 4096
_GIVE_WAY_S = 1.0
# Every run passes through these, so they are not worth an event.
_ROUTINE_REASONS = (Reason.WAITING_FOR_POD, Reason.POD_STARTING, Reason.SIDECAR_STARTING)
# These keep a run Pending without anything being wrong.
_EXPECTED_WAITS = (Reason.WAITING_FOR_CODE, Reason.BACKING_OFF)


class Transition(NamedTuple):
    """Holds one change of a status that is worth an event."""

    type: Literal["Normal", "Warning"]
    reason: str
    message: str


def transitions(old: Status, new: Status) -> list[Transition]:
    """Returns what has happened between two statuses of one run."""
    found = []
    is_restored = new.restore_time and new.restore_time != old.restore_time
    if is_restored:
        found.append(Transition("Normal", str(Reason.RESTORED), "the run was restored from a backup"))
    if is_restored and new.final:
        # All else happened before the backup.
        return found
    if new.job and not old.job:
        found.append(Transition("Normal", str(Reason.JOB_CREATED), f"made Job {new.job.name}"))
    before, after = (status.condition(ConditionType.MPS_VALIDATED) for status in (old, new))
    if after and after.status == "True" and not (before and before.status == "True"):
        found.append(Transition("Normal", after.reason, after.message))
    if new.last_failure and new.last_failure != old.last_failure and not new.final:
        found.append(Transition("Warning", new.last_failure.reason, new.last_failure.message))
    unheard = [text for text in new.warnings or () if text not in (old.warnings or ())]
    found += [Transition("Warning", str(Reason.TRAINER_WARNED), text) for text in unheard]
    warnings = _warnings(new)
    found += [Transition("Warning", *warning) for warning in warnings.items() if warning[0] not in _warnings(old)]
    if new.reason and new.reason != old.reason and new.reason not in (*_ROUTINE_REASONS, *warnings):
        trouble = new.phase in (Phase.FAILED, Phase.PENDING) and new.reason not in _EXPECTED_WAITS
        found.append(Transition("Warning" if trouble else "Normal", new.reason, new.message or str(new.phase)))
    return found


def _warnings(status: Status) -> dict[str, str]:
    found = map(status.condition, (ConditionType.STORAGE_INTACT, ConditionType.QUEUE_LABEL_APPLIED))
    return {condition.reason: condition.message for condition in found if condition}


class EventRecorder:
    """Posts events one at a time in the background, and slows down while runs are waiting for a pass."""

    def __init__(self, api: Api, waiting_runs: Sized) -> None:
        self._api, self._waiting_runs = api, waiting_runs
        self._pending: asyncio.Queue[Object] = asyncio.Queue(_MAX_PENDING)

    def record(self, resource: Object, old: Status, new: Status, now: datetime) -> None:
        """Logs each transition and queues its event. An event that finds the queue full is dropped."""
        subject = {name: resource["metadata"][name] for name in ("name", "namespace", "uid")}
        for event_type, reason, message in transitions(old, new):
            log.info("%s/%s: %s: %s", subject["namespace"], subject["name"], reason, message[:200])
            event = {
                "metadata": {"generateName": f"{subject['name']}-"},
                "involvedObject": subject | {"apiVersion": API_VERSION, "kind": KIND},
                "source": {"component": "mpstrain-operator"},
                "type": event_type,
                "reason": reason,
                "message": message[:1024],
                "count": 1,
                **dict.fromkeys(("firstTimestamp", "lastTimestamp"), f"{now:%Y-%m-%dT%H:%M:%SZ}"),
            }
            with contextlib.suppress(asyncio.QueueFull):
                self._pending.put_nowait(event)

    async def keep_posting(self) -> None:
        while True:
            event = await self._pending.get()
            if len(self._waiting_runs):
                await asyncio.sleep(_GIVE_WAY_S)
            try:
                await self._api.create(EVENTS.path(event["involvedObject"]["namespace"]), event)
            except Exception as error:
                log.debug("an event was lost: %r", error)
