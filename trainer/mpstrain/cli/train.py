"""Defines the commands `mpstrain train` and `mpstrain probe`."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from mpstrain.cli import request
from mpstrain.cli.shell import Json, show
from mpstrain.contract.config import keys
from mpstrain.contract.config.members import about_member
from mpstrain.contract.config.registry import ALGORITHMS, TASKS, one_of
from mpstrain.contract.report.errors import MpstrainError, ProbeRefused
from mpstrain.contract.report.rows import MAX_MEMBERS
from mpstrain.host import console
from mpstrain.runtime import full_disk
from mpstrain.runtime.reporter import Reporter
from mpstrain.runtime.signals import Interrupted, StopRequest

if TYPE_CHECKING:
    from mpstrain.contract.resource.spec import Spec

log = logging.getLogger(__name__)

Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as algo.seed=2.")]
ReportFile = Annotated[
    Path | None, typer.Option(envvar="MPSTRAIN_REPORT_FILE", help="For a scheduler: keep a report here.")
]
ReportId = Annotated[str, typer.Option(envvar="MPSTRAIN_REPORT_ID", help="For a scheduler: the report's ID.")]


def train(
    settings: Settings = None,
    task: Annotated[str | None, typer.Option(help=f"{one_of(TASKS)}.")] = None,
    algo: Annotated[str | None, typer.Option(help=f"{one_of(ALGORITHMS)}. Unset: the task's default.")] = None,
    sim: Annotated[str | None, typer.Option(help="Such as mujoco or mjwarp. Unset: by task and device.")] = None,
    resume: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Go on with the run in this directory, as it was set up.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print every key, its value and where that comes from, and stop.")
    ] = False,
    file: Annotated[
        str | None, typer.Option("--file", "-f", help="A CudaMpsTraining resource, or - for standard input.")
    ] = None,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Train one member for each combination, side by side.")
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, max=MAX_MEMBERS, help=f"How many members train at once. Unset: {MAX_MEMBERS}.")
    ] = None,
    member: Annotated[
        list[str] | None, typer.Option(metavar="JSON", help="For a scheduler: one member, as in members.json.")
    ] = None,
    render_mode: Annotated[Literal["none"], typer.Option(help="Training never draws; see play --video.")] = "none",
    report_file: ReportFile = None,
    report_id: ReportId = "",
    report_port: Annotated[
        int | None,
        typer.Option(envvar="MPSTRAIN_REPORT_PORT", min=1, max=65535, help="For a scheduler: serve /report, /metrics."),
    ] = None,
    report_host: Annotated[
        str, typer.Option(envvar="MPSTRAIN_REPORT_HOST", help="For a scheduler: serve them on this address.")
    ] = "127.0.0.1",
) -> None:
    """Train a policy, or resume a run.

    All else is set by keys, such as algo.seed=2 or training.log_dir=runs/walk. `mpstrain train --task NAME --dry-run`
    lists the keys of a task, and docs/keys.md explains them.
    """
    reporter = Reporter(report_id, report_file)
    with _reported(reporter) as stop:
        if report_port:
            reporter.serve(report_host, report_port)
        flags = request.Flags(task, algo, sim, keys.parse_assignments(settings or ()))
        if sum(map(bool, (file, resume, member))) > 1:
            raise keys.invalid("-f, --resume and --member each give a run's own settings. Keep one of them.")
        spec = _read_spec(file) if file else None
        if spec and spec.probe_only:
            if dry_run or sweep:
                raise keys.invalid(
                    "this resource is probeOnly, so it has no keys for --dry-run or --sweep. Remove one."
                )
            raise typer.Exit(_probe(flags.overrides, reporter, as_json=False))
        if sweep and (resume or member or (spec and spec.members)):
            raise keys.invalid("--sweep makes members, and this run is set up already. Remove one.")
        if resume:
            asked = request.members_of_run(resume, flags)
        elif member:
            asked = request.members_of_arguments(member, flags)
        elif spec and spec.members:
            asked = request.members_of_resource(spec, flags)
        else:
            variants = request.swept(sweep, flags) if sweep else {"": flags}
            asked = {
                name: request.from_resource(spec, own) if spec else request.from_flags(own)
                for name, own in variants.items()
            }
        if parallel and "" in asked:
            raise keys.invalid("--parallel has no effect on a run that has no members. Add --sweep KEY=A,B.")
        if (report_file or report_port) and len(asked) > MAX_MEMBERS:
            raise keys.invalid(
                f"a report holds {MAX_MEMBERS} members at most, and this sweep has {len(asked)}. Split it."
            )
        if dry_run:
            _show_settings(asked)
            return
        raise typer.Exit(_train(asked, parallel or MAX_MEMBERS, reporter, stop))


def _read_spec(file: str) -> "Spec":
    from mpstrain.contract.resource.documents import read_run

    return read_run(file).spec


def _train(asked: dict[str, request.Asked], parallel: int, reporter: Reporter, stop: StopRequest) -> int:
    """A run that has no members is the one entry of `asked`, with the name ""."""
    from mpstrain.pack import supervisor
    from mpstrain.runtime import session

    if alone := asked.get(""):
        return session.train(alone.request, alone.resumed, reporter, stop)
    return supervisor.train({name: member.request for name, member in asked.items()}, parallel, reporter, stop)


def _show_settings(asked: dict[str, request.Asked]) -> None:
    with console.results_alone() as results:
        from mpstrain.runtime import dry_run

        for name, (own, sources, resumed) in asked.items():
            if name:
                print(f"# member {name}", file=results)
                if parent := own.overrides.get("training.log_dir"):
                    own = replace(own, overrides={**own.overrides, "training.log_dir": f"{parent}/{name}"})
            with about_member(name):
                found = dry_run.settings(own, resumed, sources)
            for key, value, source in found:
                print(f"{f'{key}={keys.as_text(value)}':60}  # {source}", file=results)


def member(descriptor: int) -> None:
    """Train as one member of a pack, which is at the other end of this socket."""
    from mpstrain.pack.link import Link
    from mpstrain.runtime import session

    link = Link(descriptor)
    with _reported(link) as stop:
        raise typer.Exit(session.train(link.receive_request(), None, link, stop, link.admit))


def probe(
    settings: Settings = None, as_json: Json = False, report_file: ReportFile = None, report_id: ReportId = ""
) -> None:
    """Prove that two processes here share the GPU through MPS, and stop."""
    reporter = Reporter(report_id, report_file)
    with _reported(reporter):
        raise typer.Exit(_probe(keys.parse_assignments(settings or ()), reporter, as_json=as_json))


def _probe(overrides: dict[str, object], reporter: Reporter, *, as_json: bool) -> int:
    from mpstrain.contract.config.settings import Training
    from mpstrain.mps.probe import prove

    if other := [key for key in overrides if key not in ("training.device", "training.devices")]:
        raise keys.invalid(f"{other[0]} has no effect on the probe. It takes training.device or training.devices.")
    try:
        proof = prove(keys.build(Training, overrides, "training."), None)
    except ProbeRefused as refusal:
        reporter.update(cuda_process_sharing=refusal.evidence)
        if as_json:
            show(refusal.evidence.model_dump() | {"reason": refusal.reason, "message": refusal.message}, True)
        raise
    proof.collector.close()
    reporter.update(state="completed", cuda_process_sharing=proof.evidence)
    log.info("MPS is in effect: %s", proof.evidence.remarks())
    show(proof.evidence.model_dump(), as_json)
    return 0


@contextlib.contextmanager
def _reported(reporter: Reporter) -> Iterator[StopRequest]:
    """Handles stop signals, and puts an early ending into the report too.

    As PID 1, Python would ignore SIGTERM without a handler.
    """
    stop = StopRequest()
    try:
        stop.install()
        yield stop
    except Interrupted:
        reporter.update(state="interrupted")
        raise typer.Exit(128 + (stop.signal or 0)) from None
    except MpstrainError as error:
        reporter.update(state="failed", error=full_disk.failure_of(error))
        raise
