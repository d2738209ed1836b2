"""Defines the commands that look at a robot or a clip before any training."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mpstrain.cli.results import Model
from mpstrain.cli.shell import Json, show
from mpstrain.config import keys
from mpstrain.config.registry import find_task
from mpstrain.config.task_options import RobotOptions
from mpstrain.host import console

log = logging.getLogger(__name__)


def check(
    task: Annotated[str, typer.Argument(help="A robot's task, as --task names it.")],
    settings: Annotated[list[str] | None, typer.Argument(metavar="[env.KEY=VALUE]...")] = None,
    video: Annotated[bool, typer.Option("--video", help="Also film the random policy, beside the picture.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The picture. Unset: NAME.check.png, in this folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Try a robot in the simulator, say what was understood of it, and draw it."""
    overrides = keys.parse_assignments(settings or ())
    find_task(task)
    if output and output.suffix != ".png":
        raise keys.invalid(f"--output cannot be {output}: its name must end in .png.")
    from mpstrain.results.video import choose_gl

    # Only a picture that was asked for is worth a failure.
    draws = choose_gl() or video or output
    from mpstrain.results import check

    picture = output or Path(re.sub(r"\W", "_", task.removesuffix(":task")) + ".check.png")
    film = picture.with_suffix(".mp4") if video else None
    with console.results_alone() as results, check.built(task, overrides) as environment:
        found: dict[str, Any] = check.describe(environment, film)
        found |= {"video": str(film)} if film else {}
        if draws:
            check.draw(environment, picture)
            found["picture"] = str(picture)
        else:
            log.warning("there is no picture, because MuJoCo needs EGL or OSMesa: `apt-get install libosmesa6`.")
        tables = {} if as_json else {name: found.pop(name) for name in ("feet", "motors", "rewards")}
        show(found, as_json, results)
        for name, rows in tables.items():
            print("", *_table(name, rows), sep="\n", file=results)


def _table(name: str, rows: Mapping[str, Mapping[str, Any]]) -> list[str]:
    lines = [[name, *next(iter(rows.values()))]]
    lines += [
        [key, *(f"{v:z.2f}" if isinstance(v, float) else str(v) for v in row.values())] for key, row in rows.items()
    ]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return ["  ".join([head.ljust(first), *map(str.rjust, cells, widths)]) for head, *cells in lines]


def clip(
    file: Annotated[Path, typer.Argument(help="A motion clip, as .npz or a table.")],
    fps: Annotated[float | None, typer.Option(min=1, max=10_000, help="As env.motion_fps, if it gives none.")] = None,
    video: Annotated[bool, typer.Option("--video", help="Film the clip.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The video. Unset: NAME.clip.mp4, in this folder.")
    ] = None,
    model: Model = None,
    task: Annotated[str, typer.Option(help="A task of the robot that the clip is for.")] = "g1_motion_tracking",
    quaternion: Annotated[Literal["xyzw", "wxyz"] | None, typer.Option(help="As env.motion_quaternion.")] = None,
    as_json: Json = False,
) -> None:
    """Say what a motion clip holds, and warn of what looks wrong with it."""
    film = output or (Path(f"{file.stem}.clip.mp4") if video else None)
    if film:
        from mpstrain.results.video import choose_gl

        choose_gl()
    from mpstrain.results import check, clip_view
    from mpstrain.robots.clips import read_clip
    from mpstrain.robots.model import RobotModel

    robot_model = RobotModel(check.robot_of(task), RobotOptions(model_file=str(model) if model else None))
    found = read_clip(file, robot_model.flat, fps, quaternion)
    remarks = [f"the clip {remark}" for remark in (*found.faults, *found.warnings, *found.notes)]
    for remark in remarks:
        log.warning("%s", remark)
    if film:
        clip_view.film(found, robot_model, film)
    details = ({"video": str(film)} if film else {}) | ({"warnings": remarks} if as_json else {})
    show(clip_view.describe(found) | details, as_json)
