"""Follows runs until all have ended, with progress bars on a terminal and with plain lines elsewhere."""

import logging
import sys
import time

from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from kubectl_mpstrain.client import TRAININGS, Kubectl
from mpstrain.contract.config.keys import invalid
from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.resource.status import ConditionType, Phase, Status

log = logging.getLogger("mpstrain.kubectl")

_POLL_S = 1.0
# A watch lasts for hours, and may not end on one lost connection.
_PATIENCE_S = 300
_DELETED = Status(phase=Phase.FAILED, reason="Deleted", message="the run was deleted before it ended")


def watch(kubectl: Kubectl, names: list[str], selector: str | None) -> bool:
    """Shows the runs' progress until all have ended, and returns whether all succeeded."""
    statuses = _read(kubectl, names, selector)
    if missing := set(names) - statuses.keys() or not statuses:
        wanted = f"is called {min(missing)}" if isinstance(missing, set) else f"matches {selector}"
        raise invalid(f"no run {wanted}. Check the namespace.")
    on_terminal, lines, last_read_at = sys.stdout.isatty(), dict[str, str](), time.monotonic()
    columns = "{task.description}", BarColumn(20), MofNCompleteColumn(), "{task.fields[state]}"
    with Progress(*columns, disable=not on_terminal) as bars:
        tasks = {name: bars.add_task(name, total=None, state="") for name in statuses}
        while True:
            for name, status in statuses.items():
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
                latest, last_read_at = _read(kubectl, names, selector), time.monotonic()
            except MpstrainError:
                if time.monotonic() - last_read_at > _PATIENCE_S:
                    raise
                continue
            statuses = {name: latest.get(name, old if old.final else _DELETED) for name, old in statuses.items()}
    for name, status in statuses.items():
        if status.phase == Phase.FAILED:
            log.error("%s failed. %s: %s", name, status.reason, _printable(status.message or ""))
    return all(status.phase == Phase.SUCCEEDED for status in statuses.values())


def _read(kubectl: Kubectl, names: list[str], selector: str | None) -> dict[str, Status]:
    resources = kubectl.get(TRAININGS, *names, selector=selector)
    return {resource["metadata"]["name"]: Status.model_validate(resource.get("status", {})) for resource in resources}


def _describe(status: Status) -> str:
    validated = status.condition(ConditionType.MPS_VALIDATED)
    parts = [str(status.phase or "New"), "MPS validated" if validated and validated.status == "True" else ""]
    if status.phase == Phase.RUNNING and status.progress:
        parts.append(status.progress.remarks())
    elif status.phase == Phase.SUCCEEDED and status.evaluation:
        parts.append(f"scores {status.evaluation.mean_return:.1f}")
    elif status.phase in (Phase.PENDING, Phase.FAILED):
        parts.append(f"{status.reason}: {_printable(status.message or '')[:120]}".replace("\n", " "))
    return "  ".join(filter(None, parts))


def _printable(text: str) -> str:
    """Removes control characters, so that text written by a pod cannot steer the user's terminal."""
    return "".join(letter for letter in text if letter.isprintable() or letter == "\n")
