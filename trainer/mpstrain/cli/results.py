"""Defines the commands that read a run directory or an exported policy."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpstrain.api.report import MAX_EPISODE_STEPS, MEASURE_PREFIX
from mpstrain.cli.shell import Json, parse_command, show
from mpstrain.config import keys
from mpstrain.host import console
from mpstrain.run import layout

if TYPE_CHECKING:
    from mpstrain.results.trials import Trial

Run = Annotated[Path, typer.Argument(help="A run directory.")]
Policy = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory, or one of its checkpoints.")]
Best = Annotated[bool, typer.Option("--best", help="Take the policy that the evaluation found best, not the last.")]

Model = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Another model file of the robot, or a run's robot.zip.")
]

# These give each column's heading, and its field of a trial with that field's format.
_COLUMNS = {
    "error m/s": ("velocity_error", ".2f"),
    "rad/s": ("yaw_rate_error", ".2f"),
    "stepping": ("stepping", ".0%"),
    "slip m/s": ("slip", ".2f"),
    "change rad": ("target_change", ".3f"),
    "jitter": ("jitter", ".1%"),
    "swings/s": ("swings_per_s", ".1f"),
    "clearance m": ("clearance", ".3f"),
    "stray": ("stray_contact", ".0%"),
}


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
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Unset: RUN/policy.onnx.")] = None,
    best: Best = False,
) -> None:
    """Write a policy as ONNX, with a description for a robot's controller beside it."""
    if output and output.suffix != ".onnx":
        raise keys.invalid(f"--output cannot be {output}: its name must end in .onnx.")
    from mpstrain.results import export
    from mpstrain.run import snapshot

    path = output or _folder(run) / (layout.BEST_ONNX if best else layout.ONNX)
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


def sim2sim(
    run: Annotated[Path, typer.Argument(help="A run directory, or an exported .onnx file with its .json beside it.")],
    command: Annotated[
        list[str] | None, typer.Option(metavar="VX,VY,YAW", help="In m/s and rad/s. Unset: 29 of the trained range.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="How long each command is measured.")] = 10,
    delay_ms: Annotated[float, typer.Option(min=0, max=1000, help="How late the motors get their targets.")] = 10,
    model: Model = None,
    as_json: Json = False,
) -> None:
    """Run an exported walking policy in plain MuJoCo, and judge how it follows commands and how it steps."""
    commands = [parse_command(text) for text in command or ()]
    from mpstrain.results import export, trials

    with contextlib.nullcontext(run) if run.suffix == ".onnx" else export.of_newest_policy(run) as policy:
        directory = layout.run_of(run if run.suffix == ".onnx" else run / layout.ONNX)
        found = trials.try_commands(policy, commands, seconds, delay_ms / 1000, model, directory)
    if as_json:
        print(json.dumps([trial._asdict() for trial in found], indent=2))
        return
    print(f"{'commanded vx, vy, yaw':>21}  {'real vx, vy, yaw':>21}", *_COLUMNS, "misses", sep="  ")
    for trial in found:
        print(_row(trial))
    met = sum(not trial.misses for trial in found)
    print(f"{met} of {len(found)} commands meet the bar.")


def _row(trial: "Trial") -> str:
    def triple(values: list[float]) -> str:
        return "".join(f"{value:z7.2f}" for value in values)

    if trial.motion is None:
        return f"{triple(trial.command)}  fell after {trial.fell_at_s:.1f} s"
    cells = [
        ("?" if (value := getattr(trial, name)) is None else format(value, form)).rjust(len(head))
        for head, (name, form) in _COLUMNS.items()
    ]
    return "  ".join((triple(trial.command), triple(trial.motion), *cells, ", ".join(trial.misses))).rstrip()
