"""Defines the commands `mpstrain train` and `mpstrain probe`."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from pydantic import ValidationError

from mpstrain.api.errors import MpstrainError, ProbeRefused
from mpstrain.api.report import MAX_MEMBERS
from mpstrain.cli.shell import Json, show
from mpstrain.config import keys
from mpstrain.config.config import Config
from mpstrain.config.members import MemberRequest, about_member, member_names, parse_sweeps
from mpstrain.config.registry import ALGORITHMS, TASKS, imported_module, one_of
from mpstrain.config.request import Request
from mpstrain.config.schema import Training
from mpstrain.host import console
from mpstrain.mps.probe import prove
from mpstrain.run import layout, records, trust
from mpstrain.run import pack as stored_pack
from mpstrain.run.directory import named_directory
from mpstrain.run.recall import recall
from mpstrain.training import pack, trainer
from mpstrain.training.member import PackReporter
from mpstrain.training.outcome import failure_of
from mpstrain.training.reporter import Reporter
from mpstrain.training.stopping import Interrupted, StopRequest

if TYPE_CHECKING:
    from mpstrain.api.spec import Spec

log = logging.getLogger(__name__)

Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as algo.seed=2.")]
ReportFile = Annotated[
    Path | None, typer.Option(envvar="MPSTRAIN_REPORT_FILE", help="For a scheduler: keep a report here.")
]
ReportId = Annotated[str, typer.Option(envvar="MPSTRAIN_REPORT_ID", help="For a scheduler: the report's ID.")]

_FLAGS = "the command line"
_KEY_OF_FIELD = {"seed": "algo.seed", "iterations": "algo.max_iterations", "algo": "algorithm", "sim": "simulator"}
_SHARED_KEYS = {"training.device", "training.devices", "training.cuda_process_sharing", "training.log_dir"}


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
        str | None, typer.Option("--file", "-f", help="A resource or a mapping of keys, or - for standard input.")
    ] = None,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Train one member for each combination, side by side.")
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, help=f"How many members train at once. Unset: {MAX_MEMBERS} for each GPU.")
    ] = None,
    gpus: Annotated[
        str | None,
        typer.Option(metavar="all|0,1", help="Spread the members over these GPUs, each under its MPS daemon."),
    ] = None,
    member: Annotated[
        list[str] | None, typer.Option(metavar="JSON", help="For a scheduler: one member, as in members.json.")
    ] = None,
    recall_only: Annotated[
        bool, typer.Option("--recall", help="For a scheduler: report how this run finished, and train nothing.")
    ] = False,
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
    report_token: Annotated[
        str, typer.Option(envvar="MPSTRAIN_REPORT_TOKEN", help="For a scheduler: serve them only to who sends this.")
    ] = "",
) -> None:
    """Train a policy, or resume a run.

    All else is set by keys, such as algo.seed=2 or training.log_dir=runs/walk. `mpstrain train --task NAME --dry-run`
    lists the keys of a task, and docs/keys.md explains them.
    """
    reporter = Reporter(report_id, report_file)
    with _reported(reporter) as stop:
        if report_port:
            reporter.serve(report_host, report_port, report_token)
        flags = Request(task or "", algo, sim, keys.parse_assignments(settings or ()))
        flags, spec = _with_file(flags.given_in(_FLAGS), file)
        if sum(map(bool, (spec, resume, member))) > 1:
            raise keys.invalid("a resource, --resume and --member each give a run's own settings. Keep one of them.")
        if spec and spec.probe_only:
            if dry_run or sweep:
                raise keys.invalid(
                    "this resource is probeOnly, so it has no keys for --dry-run or --sweep. Remove one."
                )
            raise typer.Exit(_probe(flags.overrides, reporter, as_json=False))
        if sweep and (resume or member or (spec and spec.members)):
            raise keys.invalid("--sweep makes members, and this run is set up already. Remove one.")
        # A run that has no members is the one entry of `requests`, with the name "".
        resumed = None
        if resume:
            requests, resumed, stored_gpus = _from_run(resume, flags)
            if not gpus and not flags.overrides.keys() & {"training.device", "training.devices"}:
                gpus = stored_gpus
        elif member:
            requests = _from_members(member, flags)
        elif spec and spec.members:
            requests = _from_members_of(spec, flags)
        else:
            variants = _swept(sweep, flags) if sweep else {"": flags}
            requests = {name: from_resource(spec, own) if spec else _alone(own) for name, own in variants.items()}
        if (parallel or gpus) and "" in requests:
            flag = "--parallel" if parallel else "--gpus"
            raise keys.invalid(f"{flag} has no effect on a run that has no members. Add --sweep KEY=A,B.")
        if gpus and (report_file or report_port):
            raise keys.invalid("a report tells of one GPU, so it cannot go with --gpus. Remove one.")
        if gpus:
            shared = Request("", overrides={"training.cuda_process_sharing": "mps"}).given_in("--gpus")
            requests = {name: request.over(shared) for name, request in requests.items()}
        if (report_file or report_port) and len(requests) > MAX_MEMBERS:
            raise keys.invalid(
                f"a report holds {MAX_MEMBERS} members at most, and this sweep has {len(requests)}. Split it."
            )
        if dry_run:
            _show_settings(requests, resumed)
        elif recall_only:
            reporter.update(**recall(requests))
        elif "" in requests:
            raise typer.Exit(trainer.Trainer(requests[""], reporter, stop, resumed=resumed).run())
        else:
            raise typer.Exit(pack.train(requests, parallel, gpus, reporter, stop))


def _with_file(flags: Request, file: str | None) -> tuple[Request, "Spec | None"]:
    """Returns the flags over the file's keys, or else the flags and the file's resource."""
    if not file:
        return flags, None
    from mpstrain.api.documents import read_run_or_keys

    found = read_run_or_keys(file)
    if not isinstance(found, dict):
        return flags, found.spec
    # A group whose keys are all commented out is null.
    given = keys.flatten({name: value for name, value in found.items() if value is not None or "." in name})
    return flags.over(_request_of(given).given_in(file)), None


def _request_of(values: Mapping[str, object]) -> Request:
    """A resource's names for the keys work too."""
    own = {_KEY_OF_FIELD.get(key, key): value for key, value in values.items()}
    if len(own) < len(values):
        twice = next(key for key in values if _KEY_OF_FIELD.get(key) in values)
        raise keys.invalid(f"{twice} and {_KEY_OF_FIELD[twice]} are the same key. Keep one.")
    task, algorithm, simulator = (keys.as_text(own.pop(name, "")) for name in ("task", "algorithm", "simulator"))
    return Request(task, algorithm or None, simulator or None, own)


def _alone(flags: Request) -> Request:
    if not flags.task:
        raise keys.invalid("nothing to train. Give --task, as in --task pendulum, or -f run.yaml, or --resume RUN.")
    return flags


def from_resource(spec: "Spec", flags: Request) -> Request:
    from mpstrain.api.spec import check_request

    implied: dict[str, object] = {}
    if spec.init_from and "training.init_from" not in flags.overrides:
        raise keys.invalid("spec.initFrom names a claim, which is not here. Add training.init_from=PATH.")
    if spec.init_from and spec.init_from.weights_only:
        implied["training.init_weights_only"] = True
    if spec.process_sharing is None and str(flags.overrides.get("training.device")).lower() in ("cpu", "mps"):
        # MPS was only the default of the device that has just been overridden.
        implied["training.cuda_process_sharing"] = None
    request = spec.request()
    check_request(request, own_image=False)
    return flags.given_in(_FLAGS).over(request.with_keys(implied).given_in("the resource"))


def _from_members_of(spec: "Spec", flags: Request) -> dict[str, Request]:
    requests = {}
    for name, own in spec.trainers().items():
        with about_member(name):
            requests[name] = from_resource(own, flags)
    return requests


def _from_members(arguments: list[str], flags: Request) -> dict[str, Request]:
    try:
        given = [MemberRequest.model_validate_json(argument) for argument in arguments]
    except ValidationError as error:
        raise keys.invalid(f"--member takes JSON with a name and a task. {' '.join(keys.describe(error))}") from None
    if len({own.name for own in given}) < len(given):
        raise keys.invalid("two members have the same name. Rename one.")
    return {own.name: flags.over(own.request().given_in("--member")) for own in given}


def _from_run(directory: Path, flags: Request) -> tuple[dict[str, Request], Config | None, str | None]:
    """Returns what was asked for there, the config of a run that has no members, and the `--gpus` of one that has."""
    if "training.log_dir" in flags.overrides:
        raise keys.invalid("--resume names the run directory, so training.log_dir has no effect. Remove one.")
    flags = flags.over(Request("", overrides={"training.log_dir": str(directory)}).given_in(_FLAGS))
    if stored := stored_pack.read(directory):
        if not flags.task and not stored_pack.trusted_origin(directory, stored):
            raise trust.refusal(next(member.task for member in stored.members if imported_module(member.task)))
        return {name: flags.over(own) for name, own in stored.requests().items()}, None, stored.gpus
    layout.require_run(directory)
    config = records.read_config(directory)
    if not flags.task and imported_module(config.task) and not trust.has_run(config, directory):
        raise trust.refusal(config.task)
    return {"": flags.over(config.request().given_in(layout.CONFIG))}, config, None


def _swept(sweeps: list[str], flags: Request) -> dict[str, Request]:
    """Returns the flags of each combination, by its member's name."""
    combinations, members = parse_sweeps(sweeps), {}
    for name, values in zip(member_names(combinations), combinations, strict=True):
        own = _request_of(values).given_in("--sweep")
        if both := {name for name in own.names if flags.sources.get(name) == _FLAGS}:
            raise keys.invalid(f"{both.pop()} is both set and swept. Keep one.")
        if shared := own.overrides.keys() & _SHARED_KEYS:
            raise keys.invalid(f"members share their device and their folder, so {shared.pop()} cannot be swept.")
        members[name] = own.over(flags)
    return members


def _show_settings(requests: Mapping[str, Request], resumed: Config | None) -> None:
    parent = named_directory(next(iter(requests.values())))
    membership = None if "" in requests else pack.membership(parent, requests)
    with console.results_alone() as results:
        for name, request in requests.items():
            if name:
                print(f"# member {name}", file=results)
                if parent:
                    request = request.with_keys({"training.log_dir": f"{parent}/{name}"})
            with about_member(name):
                config = trainer.dry_run(request, resumed, membership)
            names = {"task": config.task, "algorithm": config.algorithm, "simulator": config.simulator}
            for key, value in {**names, **config.values}.items():
                print(f"{f'{key}={keys.as_text(value)}':60}  # {config.sources.get(key, 'the default')}", file=results)


def member(descriptor: int) -> None:
    """Train as one member of a pack, which is at the other end of this socket."""
    reporter = PackReporter(descriptor)
    with _reported(reporter) as stop:
        request = reporter.wait_for_request()
        raise typer.Exit(trainer.Trainer(request, reporter, stop, pack=reporter.membership, admit=reporter.admit).run())


def probe(
    settings: Settings = None, as_json: Json = False, report_file: ReportFile = None, report_id: ReportId = ""
) -> None:
    """Prove that two processes here share the GPU through MPS, and stop."""
    reporter = Reporter(report_id, report_file)
    with _reported(reporter):
        raise typer.Exit(_probe(keys.parse_assignments(settings or ()), reporter, as_json=as_json))


def _probe(overrides: Mapping[str, object], reporter: Reporter, *, as_json: bool) -> int:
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
        reporter.update(state="failed", error=failure_of(error))
        raise
