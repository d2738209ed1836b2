"""Follows files that a trainer only appends to, which are its log and its metrics."""

import base64
import contextlib
import json
import re
import subprocess
from typing import NamedTuple

from kubectl_mpstrain.client import TRAININGS, Kubectl, failure
from kubectl_mpstrain.helper import helper, in_trainer
from kubectl_mpstrain.locate import Run
from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.resource.pod import RUNS_DIR

# A user's own code can make any file on the claim, and these names become paths on this machine.
_PLAIN_NAME = re.compile(r"([a-z0-9][-a-z0-9]*/)?\w[-.\w]*", re.ASCII)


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
