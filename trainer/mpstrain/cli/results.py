"""Defines the commands that read a run directory."""

from pathlib import Path
from typing import Annotated

import typer

from mpstrain.cli.shell import Json, parse_command, show
from mpstrain.contract.config import keys
from mpstrain.contract.report.records import MAX_EPISODE_STEPS, MEASURE_PREFIX
from mpstrain.host import console
from mpstrain.results import run_files

Run = Annotated[Path, typer.Argument(help="A run directory.")]
Policy = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory, or one of its checkpoints.")]
Best = Annotated[bool, typer.Option("--best", help="Take the best policy so far, not the latest.")]


def play(
    run: Policy,
    settings: Annotated[list[str] | None, typer.Argument(metavar="[env.KEY=VALUE]...")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, max=10**6, help="Unset: 10, or 1 with --video.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seeds the episodes.")] = 0,
    max_steps: Annotated[
        int | None,
        typer.Option(min=1, help=f"Cut an episode off here. Unset: the task's limit, or {MAX_EPISODE_STEPS}."),
    ] = None,
    video: Annotated[bool, typer.Option("--video", help="Record the episodes.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The video. Unset: RUN/play.mp4.")] = None,
    best: Best = False,
    command: Annotated[
        str | None, typer.Option(metavar="VX,VY,YAW", help="Hold this velocity command, in m/s and rad/s.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Evaluate a policy, without exploration noise."""
    overrides, held = keys.parse_assignments(settings or ()), parse_command(command) if command else None
    from mpstrain.results import play, snapshot

    film = output or (_folder(run) / "play.mp4" if video else None)
    found = snapshot.find(run, best=best)
    details = {"iteration": found.header.iteration} | ({"video": str(film)} if film else {})
    with console.results_alone() as results:
        episodes = episodes or (1 if film else 10)
        evaluation, measures = play.play(found, overrides, episodes, seed, max_steps, film and film.absolute(), held)
        by_name = {MEASURE_PREFIX + name: value for name, value in measures.items()}
        show(evaluation.model_dump() | by_name | details, as_json, results)


def export(
    run: Policy,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Unset: RUN/policy.onnx.")] = None,
    best: Best = False,
) -> None:
    """Write a policy as ONNX, with a description for a robot's controller beside it."""
    if output and output.suffix != ".onnx":
        raise keys.invalid(f"--output cannot be {output}: its name must end in .onnx.")
    from mpstrain.results import export, snapshot

    path = output or _folder(run) / ("best_policy.onnx" if best else run_files.ONNX)
    export.export(snapshot.find(run, best=best), path)
    print(path)


def metrics(
    run: Run,
    last: Annotated[int, typer.Option(min=1, help="How many iterations.")] = 100,
    as_json: Json = False,
) -> None:
    """Print the mean speed and timings of a run's last iterations."""
    from mpstrain.results import scalars

    run_files.require_run(run)
    show(scalars.mean_timings(scalars.read_points(run), last), as_json)


def report(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Run directories, or folders with runs at any depth.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Unset: report.html, in PATH if there is only one.")
    ] = None,
    separate: Annotated[bool, typer.Option("--separate", help="Draw every run, not the mean over seeds.")] = False,
) -> None:
    """Write one HTML page with learning curves and final results over seeds, where the time went, and the evidence."""
    from mpstrain.results import page

    path = output or (paths[0] if len(paths) == 1 else Path()) / "report.html"
    page.write(paths, path, separate=separate)
    print(path)


def _folder(path: Path) -> Path:
    return path.parent if path.is_file() else path
