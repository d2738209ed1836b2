"""Defines the commands `mpstrain train` and `mpstrain probe`."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from mpstrain.cli import request
from mpstrain.cli.shell import Json, show
from mpstrain.contract.config import keys
from mpstrain.contract.config.registry import ALGORITHMS, TASKS, one_of
from mpstrain.contract.report.errors import MpstrainError, ProbeRefused
from mpstrain.host import console
from mpstrain.runtime import full_disk
from mpstrain.runtime.reporter import Reporter
from mpstrain.runtime.signals import Interrupted, StopRequest

log = logging.getLogger(__name__)

Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as algo.seed=2.")]
ReportFile = Annotated[
    Path | None, typer.Option(envvar="MPSTRAIN_REPORT_FILE", help="For a scheduler: keep a report here.")
]
ReportId = Annotated[str, typer.Option(envvar="MPSTRAIN_REPORT_ID", help="For a scheduler: the report's ID.")]


def train(
    settings: Settings = None,
    task: Annotated[str | None, typer.Option(help=f"{one_of(TASKS)}.")] = None,
    algo: Annotated[str | None, typer.Option(help=f"{one_of(ALGORITHMS)}. Unset: sac.")] = None,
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
        if file and resume:
            raise keys.invalid("--resume takes the run's own settings, so it cannot be combined with -f. Remove one.")
        if file:
            from mpstrain.contract.resource.documents import read_run

            spec = read_run(file).spec
            if spec.probe_only and dry_run:
                raise keys.invalid("--dry-run lists a training's keys, and this resource is probeOnly. Remove one.")
            if spec.probe_only:
                raise typer.Exit(_probe(flags.overrides, reporter, as_json=False))
            asked = request.from_resource(spec, flags)
        else:
            asked = request.from_run(resume, flags) if resume else request.from_flags(flags)
        if dry_run:
            _show_settings(asked)
            return
        from mpstrain.runtime import session

        raise typer.Exit(session.train(asked.request, asked.resumed, reporter, stop))


def _show_settings(asked: request.Asked) -> None:
    with console.results_alone() as results:
        from mpstrain.runtime import dry_run

        found = dry_run.settings(asked.request, asked.resumed, asked.sources)
        for key, value, source in found:
            print(f"{f'{key}={keys.as_text(value)}':60}  # {source}", file=results)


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
