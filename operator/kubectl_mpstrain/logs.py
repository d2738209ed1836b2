"""Shows the log that a run keeps in its directory, which has every attempt and outlives the pods."""

import logging
import subprocess
import time
from pathlib import PurePosixPath

from kubectl_mpstrain.client import Kubectl
from kubectl_mpstrain.locate import Run
from kubectl_mpstrain.tail import Addition, Tail
from kubectl_mpstrain.terminal import printable
from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.resource.spec import RUN_LABEL
from mpstrain.results.run_files import LOG

log = logging.getLogger("mpstrain.kubectl")

_POLL_S = 2.0


def show_logs(kubectl: Kubectl, runs: list[Run], member: str | None = None, *, follow: bool) -> bool:
    """Prints the logs, with `follow` until the runs have ended, and returns whether each run had one."""
    readers = [_Reader(kubectl, run, member, named=len(runs) > 1) for run in runs]
    while True:
        for reader in readers:
            reader.show_what_is_new()
        if not follow or all(reader.tail.has_ended for reader in readers):
            break
        time.sleep(_POLL_S)
        for reader in readers:
            reader.tail.refresh()
    shown = [reader.has_shown or _show_pod_logs(kubectl, reader.tail.run) for reader in readers]
    return all(shown)


class _Reader:
    def __init__(self, kubectl: Kubectl, run: Run, member: str | None, *, named: bool) -> None:
        run.check_member(member)
        self.tail = Tail(kubectl, run, f"{LOG}*", member)
        self.has_shown = False
        self._prefix = [run.name] if named else []

    def show_what_is_new(self) -> None:
        try:
            additions = self.tail.read()
        except MpstrainError as error:
            log.warning("the stored log of %s cannot be read. %s", self.tail.run.name, error.message)
            return
        # A long log has an earlier part, which comes first. One that appears later has been shown as it was written.
        earlier = [] if self.has_shown else [part for part in additions if not part.name.endswith(LOG)]
        for part in (*earlier, *(part for part in additions if part.name.endswith(LOG))):
            self._show(part)

    def _show(self, part: Addition) -> None:
        source = "/".join([*self._prefix, *PurePosixPath(part.name).parent.parts])
        for line in printable(part.data.decode(errors="replace")).splitlines():
            print(f"[{source}] {line}" if source else line, flush=True)
        self.has_shown = True


def _show_pod_logs(kubectl: Kubectl, run: Run) -> bool:
    """Serves a probe, an ephemeral run, a trainer that refused before it had a directory, and a mere viewer."""
    command = kubectl.command("logs", f"--selector={RUN_LABEL}={run.name}", "--container=trainer", "--tail=-1")
    text = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace").stdout
    if text:
        print(printable(text), end="", flush=True)
    else:
        state = f" It is {run.status.phase}: {printable(run.status.message or '')}" if run.status.phase else ""
        log.error("%s has no stored log, and no pod with one.%s", run.name, state)
    return bool(text)
