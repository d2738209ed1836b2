"""Defines the `mpstrain mps` commands, which are the only ones that ever start or stop a daemon."""

import contextlib
import json
import logging
import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from mpstrain.api.errors import MpstrainError, Reason
from mpstrain.cli.shell import Json, new_app, show
from mpstrain.cuda.nvml import display_uuid
from mpstrain.mps import doctor as checks
from mpstrain.mps import supervisor, workstation
from mpstrain.mps.supervisor import Supervisor, ready_server

app = new_app("Run and inspect an MPS daemon.")

Gpu = Annotated[str | None, typer.Option(help="A UUID, or an index in `nvidia-smi -L`. Unset: cuda:0.")]
Name = Annotated[str | None, typer.Option(help="The daemon's name, where you have several.")]
PipeDirectory = Annotated[Path, typer.Option(help="The daemon's pipe directory.")]
LogDirectory = Annotated[Path | None, typer.Option(help="For the daemon's log. Unset: the pipe directory.")]
FailureFile = Annotated[Path | None, typer.Option(help="On a failure, write its reason here as JSON.")]


@app.command()
def start(gpu: Gpu = None, name: Name = None, as_json: Json = False) -> None:
    """Start a daemon in the background, and wait for its server. Trainers then find it by themselves."""
    record = workstation.start(supervisor.choose_gpu(gpu), name)
    if as_json:
        show(workstation.describe(record), as_json)
    else:
        print(f"{record.name} serves {display_uuid(record.gpu_uuid)}. Train with training.cuda_process_sharing=mps.")


@app.command()
def stop(
    name: Name = None,
    every: Annotated[bool, typer.Option("--all", help="Stop all of your daemons.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Even if it has clients.")] = False,
    as_json: Json = False,
) -> None:
    """Stop a daemon that `start` started."""
    chosen = workstation.select(name, every=every)
    for record in chosen:
        workstation.stop(record, force=force)
    names = [record.name for record in chosen]
    print(json.dumps({"stopped": names}) if as_json else f"stopped: {', '.join(names) or 'none was running'}")


@app.command()
def status(as_json: Json = False) -> None:
    """List the daemons that `start` started. Exits 1 if none is live."""
    found = [workstation.describe(record) for record in workstation.known()]
    line = "{name}: {state}, GPU {gpu_uuid}, server {server_pid}, clients {client_pids}, at {pipe_directory}"
    lines = [line.format_map(daemon) for daemon in found] or ["No daemon. Start one with `mpstrain mps start`."]
    print(json.dumps({"daemons": found}, indent=2) if as_json else "\n".join(lines))
    raise typer.Exit(0 if any(daemon["state"] == "live" for daemon in found) else 1)


@app.command()
def env(name: Name = None, as_json: Json = False) -> None:
    """Print the variables with which any CUDA program joins a daemon, for a shell's eval."""
    live = [record for record in workstation.select(name) if record.state() == "live"]
    if not live:
        raise MpstrainError(Reason.NO_LIVE_DAEMON, "no daemon is running. Start one with `mpstrain mps start`.")
    variables = live[0].variables() | {"CUDA_VISIBLE_DEVICES": display_uuid(live[0].gpu_uuid)}
    exports = [f"export {variable}={shlex.quote(value)}" for variable, value in variables.items()]
    print(json.dumps(variables, indent=2) if as_json else "\n".join(exports))


@app.command()
def doctor(gpu: Gpu = None, as_json: Json = False) -> None:
    """Check each precondition of an MPS run, and say how to mend those that fail."""
    findings = checks.examine(gpu)
    lines = [f"{finding.result:8}{finding.check:10}{finding.message}" for finding in findings]
    print(json.dumps({"checks": [f._asdict() for f in findings]}, indent=2) if as_json else "\n".join(lines))
    raise typer.Exit(0 if all(finding.result == "passed" for finding in findings) else 1)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...")],
    gpu: Gpu = None,
    pipe_dir: Annotated[Path | None, typer.Option(help="Unset: a temporary one.")] = None,
    log_dir: LogDirectory = None,
    failure_file: FailureFile = None,
) -> None:
    """Run a command under a daemon of its own, and exit as the command does."""
    with supervisor.failure_written_to(failure_file), contextlib.ExitStack() as stack:
        chosen = supervisor.choose_gpu(gpu)
        if pipe_dir is None:
            pipe_dir = supervisor.new_pipe_directory()
            stack.callback(shutil.rmtree, pipe_dir)
        raise typer.Exit(supervisor.run_under(Supervisor(chosen, pipe_dir, log_dir or pipe_dir), command))


@app.command()
def serve(
    pipe_dir: PipeDirectory,
    log_dir: LogDirectory = None,
    gpu: Gpu = None,
    env_dir: Annotated[Path | None, typer.Option(help="Name the GPU in env files there, for the trainer.")] = None,
    failure_file: FailureFile = None,
) -> None:
    """Keep a daemon and its server in the foreground until SIGTERM. This is the sidecar."""
    logging.getLogger("mpstrain.mps").setLevel(logging.DEBUG)
    with supervisor.failure_written_to(failure_file):
        chosen = supervisor.sidecar_gpu(gpu)
        if env_dir:
            supervisor.hand_over(chosen, env_dir)
        supervisor.serve(Supervisor(chosen, pipe_dir, log_dir or pipe_dir))


@app.command()
def ready(pipe_dir: PipeDirectory) -> None:
    """Exit 0 if `serve` has a live server there. This is the sidecar's startup probe."""
    if not ready_server(pipe_dir):
        raise MpstrainError(Reason.SERVER_UNAVAILABLE, f"no server is ready at {pipe_dir}.")
