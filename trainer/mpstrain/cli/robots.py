"""Defines the commands `mpstrain sim2sim` and `mpstrain clip`."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpstrain.cli.shell import Json, parse_command, show
from mpstrain.results import run_files

if TYPE_CHECKING:
    from mpstrain.results.trials import Trial

log = logging.getLogger(__name__)

Model = Annotated[Path | None, typer.Option(metavar="FILE", help="The robot's MJCF file, if not the usual one.")]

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
    from mpstrain.results import trials

    policy = run if run.suffix == ".onnx" else run / run_files.ONNX
    found = trials.try_commands(policy, commands, seconds, delay_ms / 1000, model)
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


def clip(
    file: Annotated[Path, typer.Argument(help="A motion clip for the G1, as .npz or .csv.")],
    fps: Annotated[float | None, typer.Option(min=1, max=10_000, help="As env.motion_fps, if it gives none.")] = None,
    video: Annotated[bool, typer.Option("--video", help="Film the clip.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The video. Unset: NAME.clip.mp4, in this folder.")
    ] = None,
    model: Model = None,
    as_json: Json = False,
) -> None:
    """Say what a motion clip holds, and warn of what looks wrong with it."""
    film = output or (Path(f"{file.stem}.clip.mp4") if video else None)
    if film:
        from mpstrain.results.video import choose_gl

        choose_gl()
    from mpstrain.clips.reading import read_clip
    from mpstrain.results import clip_view
    from mpstrain.robots import G1
    from mpstrain.robots.rig import Rig

    rig = Rig(G1, str(model) if model else None)
    found = read_clip(file, rig.model, fps)
    remarks = [f"the clip {remark}" for remark in (*found.warnings, *found.notes)]
    for remark in remarks:
        log.warning("%s", remark)
    if film:
        clip_view.film(found, rig, film)
    details = ({"video": str(film)} if film else {}) | ({"warnings": remarks} if as_json else {})
    show(clip_view.describe(found) | details, as_json)
