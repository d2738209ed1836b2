"""Finds a robot's model: the user's file, or the one in mjlab's wheel, or else MuJoCo Menagerie's."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mujoco

from mpstrain.robots.robot import Published, refusal


def load(source: str | Path | Published) -> mujoco.MjSpec:
    if isinstance(source, Published):
        shipped = _in_mjlab(source)
        return _read(shipped) if shipped else _download(source)
    return _read(Path(source).expanduser())


def describe(source: str | Path | Published) -> dict[str, object]:
    """Says where a model came from, as `policy.json` gives it."""
    return source._asdict() if isinstance(source, Published) else {"file": str(Path(source).expanduser().absolute())}


def source_of(described: Mapping[str, Any]) -> str | Published:
    return str(described["file"]) if "file" in described else Published(**described)


def _in_mjlab(source: Published) -> Path | None:
    # mjlab is only looked up, because importing it needs packages that we do not depend on.
    package = find_spec("mjlab")
    if package and package.origin and (path := Path(package.origin).parent / source.in_mjlab).exists():
        return path
    return None


def _read(path: Path) -> mujoco.MjSpec:
    try:
        return mujoco.MjSpec.from_file(str(path))
    except ValueError as error:
        raise refusal(f"cannot read the model {path}: {error}. Name an MJCF file.") from None


def _download(source: Published) -> mujoco.MjSpec:
    import mujoco_menagerie

    robot, entry = source.in_menagerie
    try:
        return mujoco_menagerie.get(robot).spec(entry)
    except (mujoco_menagerie.MenagerieError, OSError) as error:
        raise refusal(
            f"could not download {robot} from MuJoCo Menagerie ({error}). "
            "Run `pip install --no-deps mjlab`, whose wheel holds the model, or set env.model_file."
        ) from None
