"""Follows runs until all have ended, with progress bars on a terminal and with plain lines elsewhere."""

import logging
import sys
import time

from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID

from kubectl_mpstrain.client import TRAININGS, Kubectl, Object, printable
from kubectl_mpstrain.locate import Run, existing
from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.api.status import ConditionType, Phase, Status

log = logging.getLogger("mpstrain.kubectl")

_POLL_S = 1.0
# A watch lasts for hours, and may not end on one lost connection.
_PATIENCE_S = 300
_DELETED = Status(phase=Phase.FAILED, reason="Deleted", message="the run was deleted before it ended")


def watch(kubectl: Kubectl, names: list[str], selector: str | None) -> bool:
    """Shows the runs' progress until all have ended, and returns whether all succeeded, retried ones aside."""
    resources = existing(kubectl, names, selector)
    runs, statuses = [Run.of(resource) for resource in resources], _statuses(resources)
    on_terminal, lines, last_read_at = sys.stdout.isatty(), dict[str, str](), time.monotonic()
    columns = "{task.description}", BarColumn(20), MofNCompleteColumn(), "{task.fields[state]}"
    with Progress(*columns, disable=not on_terminal) as bars:
        tasks: dict[str, TaskID] = {}
        while True:
            for name, status in _with_members(statuses).items():
                if name not in tasks:
                    tasks[name] = bars.add_task(name, total=None, state="")
                state, progress = _describe(status), status.progress
                done = {"completed": progress.iteration, "total": progress.total} if progress else {}
                bars.update(tasks[name], state=escape(state), **done)  # type: ignore[arg-type]
                line = f"{name}  {progress.summary + '  ' if progress else ''}{state}"
                if not on_terminal and lines.get(name) != line:
                    print(line, flush=True)
                    lines[name] = line
            if all(status.final for status in statuses.values()):
                break
            time.sleep(_POLL_S)
            try:
                latest, last_read_at = _statuses(kubectl.get(TRAININGS, *names, selector=selector)), time.monotonic()
            except MpstrainError:
                if time.monotonic() - last_read_at > _PATIENCE_S:
                    raise
                continue
            statuses = {name: latest.get(name, old if old.final else _DELETED) for name, old in statuses.items()}
    judged = {run.name: statuses[run.name] for run in runs if not run.is_retried_among(runs)}
    for name, status in judged.items():
        if status.phase == Phase.FAILED:
            log.error("%s failed. %s: %s", name, status.reason, printable(status.message or ""))
    return all(status.phase == Phase.SUCCEEDED for status in judged.values())


def _statuses(resources: list[Object]) -> dict[str, Status]:
    return {run.name: run.status for run in map(Run.of, resources)}


def _with_members(statuses: dict[str, Status]) -> dict[str, Status]:
    """Puts each member after its run, in the form of a run of its own."""
    rows = {}
    for name, status in statuses.items():
        rows[name] = status
        rows |= {f"{name}/{member.name}": Status(**dict(member)) for member in status.members or ()}
    return rows


def _describe(status: Status) -> str:
    validated = status.condition(ConditionType.MPS_VALIDATED)
    parts = [str(status.phase or "New"), "MPS validated" if validated and validated.status == "True" else ""]
    if status.phase == Phase.RUNNING and status.progress:
        parts += [
            status.progress.remarks(),
            "" if status.reason in (None, Reason.TRAINER_STARTED) else f"warning: {status.reason}",
        ]
    elif status.phase == Phase.SUCCEEDED and status.evaluation:
        parts.append(f"evaluation return {status.evaluation.mean_return:.1f}")
    elif status.phase in (Phase.PENDING, Phase.FAILED) and status.reason:
        parts.append(f"{status.reason}: {printable(status.message or '')}".replace("\n", " "))
    return "  ".join(filter(None, parts))
