"""Lays a pack out in its directory: a record of its members, and a run directory for each."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.config.members import MemberRequest
from mpstrain.contract.config.settings import TrainRequest
from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.evidence import Record
from mpstrain.contract.report.reasons import Reason
from mpstrain.host.files import write_atomically
from mpstrain.pack import earlier
from mpstrain.pack.member import Member
from mpstrain.results import run_files


class _Members(Record):
    """Lets `--resume` find the members, even those that never started. It is stored as `members.json`."""

    schema_version: Literal[1] = 1
    members: list[MemberRequest]


def stored_requests(directory: Path) -> dict[str, TrainRequest] | None:
    """Returns the members that were last asked for here, or None if this is no pack's directory."""
    path = directory / run_files.MEMBERS
    return (
        {member.name: member.request() for member in run_files.read(_Members, path).members} if path.exists() else None
    )


def refuse_a_single_runs(directory: Path) -> None:
    if (directory / run_files.CONFIG).exists():
        raise invalid(f"{directory} holds a run that has no members. Choose another training.log_dir.")


def prepare(directory: Path, requests: Mapping[str, TrainRequest], threads: int) -> list[Member]:
    """Records the members, and returns each with its own directory and its share of the CPU."""
    record = _Members(members=[MemberRequest.of(name, request) for name, request in requests.items()])
    members = []
    try:
        write_atomically(directory / run_files.MEMBERS, record.model_dump_json(indent=2).encode())
        for name, request in requests.items():
            own = directory / name
            earlier.adopt_if_finished(request.config(), "algo.max_iterations" in request.overrides, own)
            overrides = {"training.threads": threads, **request.overrides, "training.log_dir": str(own)}
            members.append(
                Member(name, replace(request, overrides=overrides), earlier.report_if_finished(request, own))
            )
    except OSError as error:
        raise MpstrainError(Reason.STORAGE_FAILED, f"cannot write to {directory}: {error}.") from None
    return members
