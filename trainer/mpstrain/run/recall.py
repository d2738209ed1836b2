"""Tells how a finished run went, from its directory alone and without torch.

The operator asks for this after a restore, so that a status claims only what the claim bears out.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from mpstrain.api import packs
from mpstrain.api.errors import InputError, Reason
from mpstrain.api.report import Report, Shutdown
from mpstrain.config.request import Request
from mpstrain.run import layout
from mpstrain.run.pack import report_if_finished


def recall(requests: Mapping[str, Request]) -> dict[str, object]:
    """Returns the fields of the report with which the run ended. Raises InputError if its results are not all there."""
    reports = {name: _stored_report(name, request) for name, request in requests.items()}
    if "" in reports:
        return {field: value for field, value in reports[""] if field != "id"}
    members = [packs.MemberReport(name, report, is_from_earlier=True) for name, report in reports.items()]
    return packs.fold(members) | {"state": "completed", "shutdown": Shutdown.after("completed", [])}


def _stored_report(name: str, request: Request) -> Report:
    directory = Path(request.training.log_dir or "", name)
    report = report_if_finished(request, directory)
    if report is None:
        problem = "holds no finished run with these settings"
    elif _weights_sha256(directory / (report.last_checkpoint or "") / layout.POLICY) != report.policy_sha256:
        problem = "lacks the policy that its summary names, or that is damaged"
    else:
        return report
    advice = "Restore the claim with its files and then the run again, or apply the original file to train afresh."
    raise InputError(
        Reason.RESULTS_LOST, f"the run's record says that it succeeded, but {directory} {problem}. {advice}"
    )


def _weights_sha256(path: Path) -> str | None:
    """Gives what `snapshot.weights_sha256` does. The library that reads this format needs torch or NumPy."""
    try:
        content = path.read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        tensors, digest = json.loads(content[8:start]), hashlib.sha256()
        for name in sorted(tensors.keys() - {"__metadata__", layout.POLICY_OBSERVATIONS}):
            first, end = tensors[name]["data_offsets"]
            digest.update(content[start + first : start + end])
    except (OSError, ValueError, KeyError):
        return None
    return digest.hexdigest()
