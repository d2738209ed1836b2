"""Follows the files that a trainer only appends to: its log, on the terminal, and its metrics, in a local TensorBoard.

Both lie in the run directory, so they have every attempt and outlive the pods.
"""

import base64
import contextlib
import json
import logging
import re
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kubectl_mpstrain.client import TRAININGS, Kubectl, failure, printable
from kubectl_mpstrain.helper import helper, in_trainer
from kubectl_mpstrain.locate import Run
from mpstrain.api.errors import MpstrainError
from mpstrain.api.pod import RUNS_DIR
from mpstrain.api.spec import RUN_LABEL
from mpstrain.config.keys import invalid
from mpstrain.run.layout import LOG

log = logging.getLogger("mpstrain.kubectl")

# A user's own code can make any file on the claim, and these names become paths on this machine.
_PLAIN_NAME = re.compile(r"([a-z0-9][-a-z0-9]*/)?\w[-.\w]*", re.ASCII)

_POLL_S = 2.0

_COPY_EVERY_S = 5


class Addition(NamedTuple):
    # This is relative to the run directory.
    name: str
    offset: int
    data: bytes


class Tail:
    """Reads through the trainer while that runs, and through a helper pod once after each attempt."""

    def __init__(self, kubectl: Kubectl, run: Run, pattern: str, member: str | None = None) -> None:
        self.run = run
        self._kubectl, self._pattern, self._member = kubectl, pattern, member
        self._sizes: dict[str, int] = {}
        self._read_after: tuple[int, bool] | None = None

    @property
    def has_ended(self) -> bool:
        return self.run.is_deleted or self.run.status.final

    def refresh(self) -> None:
        if not self.has_ended:
            resource = self._kubectl.get_one(TRAININGS, self.run.name)
            self.run = Run.of(resource) if resource else self.run._replace(is_deleted=True)

    def read(self) -> list[Addition]:
        """Returns what is new since the last call. Raises MpstrainError if the claim cannot be read."""
        run = self.run
        if not run.has_claim or not (run.is_deleted or run.status.start_time):
            return []
        if not run.is_deleted and (call := in_trainer(self._kubectl, run)):
            # If the trainer has only just ended, the helper reads the rest.
            with contextlib.suppress(MpstrainError):
                additions, self._read_after = self._read_through(call), None
                return additions
        moment = run.status.attempts, self.has_ended
        if moment == self._read_after:
            return []
        self._read_after = moment
        with helper(self._kubectl, run) as call:
            return self._read_through(call)

    def _read_through(self, call: list[str]) -> list[Addition]:
        folder = f"{RUNS_DIR}/{self.run.path_of(self._member)}"
        command = [*call, "send_additions", folder, self._pattern, json.dumps(self._sizes)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise failure(done.stderr)
        try:
            lines = map(json.loads, done.stdout.splitlines())
            sent = [Addition(name, int(offset), base64.b64decode(data)) for name, offset, data in lines]
        except ValueError:
            raise failure(f"what was read of {self.run.name} arrived cut short.") from None
        additions = [addition for addition in sent if _PLAIN_NAME.fullmatch(addition.name)]
        self._sizes |= {name: offset + len(data) for name, offset, data in additions}
        return additions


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


def serve_tensorboard(kubectl: Kubectl, runs: list[Run], port: int) -> None:
    """Serves on the loopback address until it is interrupted."""
    if not find_spec("tensorboard"):
        raise invalid("TensorBoard is not installed here. Run `pip install tensorboard`.")
    tails = [Tail(kubectl, run, "events.out.tfevents.*") for run in runs]
    with tempfile.TemporaryDirectory(prefix="mpstrain-tensorboard-") as folder:
        # A resumed run has several files, and by default TensorBoard follows only the last.
        flags = f"--logdir={folder}", "--host=127.0.0.1", f"--port={port}", "--reload_multifile=true"
        with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *flags], stdout=sys.stderr) as board:
            try:
                print(f"http://127.0.0.1:{port}/", flush=True)
                while board.poll() is None:
                    for tail in tails:
                        _copy_what_is_new(tail, Path(folder, tail.run.name))
                    time.sleep(_COPY_EVERY_S)
            finally:
                board.terminate()
    raise failure(f"TensorBoard has ended, with the message above. If port {port} is in use, give another --port.")


def _copy_what_is_new(tail: Tail, folder: Path) -> None:
    try:
        tail.refresh()
        additions = tail.read()
    except MpstrainError as error:
        log.warning("the metrics of %s cannot be read. %s", tail.run.name, error.message)
        return
    for name, offset, data in additions:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("ab" if offset else "wb") as file:
            file.write(data)
