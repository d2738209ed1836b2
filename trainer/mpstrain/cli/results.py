"""Defines the commands that read a run directory or an exported policy."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mpstrain.api.report import MAX_EPISODE_STEPS, MEASURE_PREFIX
from mpstrain.cli.shell import Json, parse_command, show
from mpstrain.config import keys
from mpstrain.host import console
from mpstrain.run import layout

Run = Annotated[Path, typer.Argument(help="A run directory.")]
Policy = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory, or one of its checkpoints.")]
Best = Annotated[bool, typer.Option("--best", help="Take the policy that the evaluation found best, not the last.")]

Model = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Another model file of the robot, or a run's robot.zip.")
]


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
    task: Annotated[
        str | None, typer.Option(help="The run's task: import it as it is here, and not as the run holds it.")
    ] = None,
    viewer: Annotated[bool, typer.Option("--viewer", help="Open MuJoCo's viewer, and steer with the keys.")] = False,
    as_json: Json = False,
) -> None:
    """Evaluate a policy, without exploration noise."""
    overrides, held = keys.parse_assignments(settings or ()), parse_command(command) if command else None
    if viewer and (video or output or episodes or as_json):
        raise keys.invalid("--viewer neither records nor evaluates. Remove --video, --output, --episodes and --json.")
    from mpstrain.results import play
    from mpstrain.run import snapshot

    if viewer:
        play.steer(snapshot.find(run, best=best), overrides, seed, max_steps, held, task)
        return
    film = output or (_folder(run) / layout.VIDEO if video else None)
    found = snapshot.find(run, best=best)
    details = {"iteration": found.header.iteration} | ({"video": str(film)} if film else {})
    with console.results_alone() as results:
        episodes = episodes or (1 if film else 10)
        played = play.play(found, overrides, episodes, seed, max_steps, film and film.absolute(), held, task)
        by_name = {MEASURE_PREFIX + name: value for name, value in played.measures.items()}
        show(played.evaluation.model_dump() | by_name | {"score": played.score} | details, as_json, results)


def export(
    run: Policy,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Unset: RUN/policy.onnx, or the folder RUN/CONTROLLER.")
    ] = None,
    best: Best = False,
    client: Annotated[
        Literal["unitree", "holosoma"] | None,
        typer.Option("--for", help="Write the folder that this controller loads."),
    ] = None,
    motors: Annotated[
        str | None,
        typer.Option(metavar="JOINT,...", help="For unitree: the joints in the SDK's order. Unset: the G1's or Go2's."),
    ] = None,
) -> None:
    """Write a policy as ONNX, with a description beside it, or as a folder for a robot's own controller."""
    if motors and not client:
        raise keys.invalid("--motors is for --for unitree. Give both, or neither.")
    if output and (output.suffix == ".onnx") == bool(client):
        needed = "with --for it names a folder" if client else "its name must end in .onnx"
        raise keys.invalid(f"--output cannot be {output}: {needed}.")
    from mpstrain.results import export
    from mpstrain.run import snapshot

    path = output or _folder(run) / (client or (layout.BEST_ONNX if best else layout.ONNX))
    if client:
        from mpstrain.results.deploy.folders import export_for

        export_for(
            client, snapshot.find(run, best=best), path, [*map(str.strip, motors.split(","))] if motors else None
        )
    else:
        export.export(snapshot.find(run, best=best), path)
    print(path)


def metrics(
    run: Run,
    last: Annotated[int, typer.Option(min=1, help="How many iterations.")] = 100,
    as_json: Json = False,
) -> None:
    """Print the mean speed and timings of a run's last iterations."""
    from mpstrain.run import scalars

    layout.require_run(run)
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
    from mpstrain.results.report import write

    path = output or (paths[0] if len(paths) == 1 else Path()) / "report.html"
    write(paths, path, separate=separate)
    print(path)


def _folder(path: Path) -> Path:
    return path.parent if path.is_file() else path
