"""Defines the commands `mpstrain train` and `mpstrain probe`."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from mpstrain.cli.shell import Json, show
from mpstrain.contract.config import keys
from mpstrain.contract.config.registry import ALGORITHMS, TASKS, one_of
from mpstrain.contract.config.settings import TrainRequest
from mpstrain.contract.report.errors import MpstrainError, ProbeRefused
from mpstrain.contract.report.records import Failure
from mpstrain.runtime.reporter import Reporter
from mpstrain.runtime.signals import Interrupted, StopRequest

log = logging.getLogger(__name__)

Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as algo.seed=2.")]
ReportFile = Annotated[Path | None, typer.Option(envvar="MPSTRAIN_REPORT_FILE", help="Keep the report here.")]
ReportId = Annotated[str, typer.Option(envvar="MPSTRAIN_REPORT_ID", help="Put this ID in the report.")]


def train(
    settings: Settings = None,
    task: Annotated[str | None, typer.Option(help=f"{one_of(TASKS)}.")] = None,
    algo: Annotated[str | None, typer.Option(help=f"{one_of(ALGORITHMS)}. Unset: sac.")] = None,
    sim: Annotated[str | None, typer.Option(help="Such as mujoco or mjwarp. Unset: by task and device.")] = None,
    file: Annotated[
        str | None, typer.Option("--file", "-f", help="A CudaMpsTraining resource, or - for standard input.")
    ] = None,
    render_mode: Annotated[Literal["none"], typer.Option(help="Training never draws; see play --video.")] = "none",
    report_file: ReportFile = None,
    report_id: ReportId = "",
    report_port: Annotated[
        int | None, typer.Option(envvar="MPSTRAIN_REPORT_PORT", min=1, max=65535, help="Serve /report and /metrics.")
    ] = None,
    report_host: Annotated[str, typer.Option(envvar="MPSTRAIN_REPORT_HOST", help="On this address.")] = "127.0.0.1",
) -> None:
    """Train a policy, or resume the run in training.log_dir."""
    reporter = Reporter(report_id, report_file)
    with _reported(reporter) as stop:
        if report_port:
            reporter.serve(report_host, report_port)
        overrides = keys.parse_assignments(settings or ())
        if file:
            from mpstrain.contract.resource.documents import read_run

            spec = read_run(file).spec
            if spec.probe_only:
                raise typer.Exit(_probe(overrides, reporter, as_json=False))
            request = spec.request()
            if spec.init_from and "training.init_from" not in overrides:
                raise keys.invalid("spec.initFrom names a claim, which is not here. Add training.init_from=PATH.")
            if spec.init_from and spec.init_from.weights_only:
                overrides = {"training.init_weights_only": True} | overrides
            if spec.process_sharing is None and str(overrides.get("training.device")).lower() in ("cpu", "mps"):
                # MPS was only the default of the device that has just been overridden.
                overrides = {"training.cuda_process_sharing": None} | overrides
        elif task:
            request = TrainRequest(task)
        else:
            raise keys.invalid("nothing to train. Give --task, as in --task pendulum, or -f run.yaml.")
        request = replace(
            request,
            task=task or request.task,
            algorithm=algo or request.algorithm,
            simulator=sim or request.simulator,
            overrides={**request.overrides, **overrides},
        )
        from mpstrain.runtime import session

        raise typer.Exit(session.train(request, reporter, stop))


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
        reporter.update(state="failed", error=Failure(reason=error.reason, message=error.message))
        raise
