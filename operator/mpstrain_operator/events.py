"""Kubernetes events for a run's transitions. They follow the status write, and losing one is harmless."""

import asyncio
import contextlib
import logging
from collections.abc import Sized
from datetime import datetime

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource import spec as resource
from mpstrain.contract.resource.status import ConditionType, Phase, Status
from mpstrain_operator.api import Api
from mpstrain_operator.objects import EVENTS, Object

log = logging.getLogger(__name__)

_GIVE_WAY_S = 1.0
_ROUTINE = (Reason.WAITING_FOR_POD, Reason.POD_STARTING, Reason.SIDECAR_STARTING)
_EXPECTED_WAITS = (Reason.WAITING_FOR_CODE, Reason.BACKING_OFF)


def transitions(old: Status, new: Status) -> list[tuple[str, str, str]]:
    """Type, reason and message."""
    found = []
    if new.job and not old.job:
        found.append(("Normal", str(Reason.JOB_CREATED), f"made Job {new.job.name}"))
    before, after = (status.condition(ConditionType.MPS_VALIDATED) for status in (old, new))
    if after and after.status == "True" and not (before and before.status == "True"):
        found.append(("Normal", after.reason, after.message))
    if new.last_failure and new.last_failure != old.last_failure and not new.final:
        found.append(("Warning", new.last_failure.reason, new.last_failure.message))
    if new.reason and new.reason != old.reason and new.reason not in _ROUTINE:
        trouble = new.phase in (Phase.FAILED, Phase.PENDING) and new.reason not in _EXPECTED_WAITS
        found.append(("Warning" if trouble else "Normal", new.reason, new.message or str(new.phase)))
    return found


class Recorder:
    """Posts one at a time, and gives way to the runs that wait for a pass."""

    def __init__(self, api: Api, work: Sized) -> None:
        self._api, self._work = api, work
        self._pending: asyncio.Queue[Object] = asyncio.Queue(4096)

    def record(self, run: Object, old: Status, new: Status, now: datetime) -> None:
        subject = {name: run["metadata"][name] for name in ("name", "namespace", "uid")}
        for kind, reason, message in transitions(old, new):
            log.info("%s/%s: %s: %s", subject["namespace"], subject["name"], reason, message[:200])
            with contextlib.suppress(asyncio.QueueFull):
                self._pending.put_nowait(
                    {
                        "metadata": {"generateName": f"{subject['name']}-"},
                        "involvedObject": subject | {"apiVersion": resource.API_VERSION, "kind": resource.KIND},
                        "source": {"component": "mpstrain-operator"},
                        "type": kind,
                        "reason": reason,
                        "message": message[:1024],
                        "count": 1,
                        **dict.fromkeys(("firstTimestamp", "lastTimestamp"), f"{now:%Y-%m-%dT%H:%M:%SZ}"),
                    }
                )

    async def keep_posting(self) -> None:
        while True:
            event = await self._pending.get()
            if len(self._work):
                await asyncio.sleep(_GIVE_WAY_S)
            try:
                await self._api.create(EVENTS.path(event["involvedObject"]["namespace"]), event)
            except Exception as error:
                log.debug("an event was lost: %r", error)
