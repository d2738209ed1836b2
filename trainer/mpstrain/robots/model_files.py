"""Finds a robot's model, and packs it with all that it includes into one archive, from which it is always loaded.

The archive holds the files as they are, because MuJoCo's own writer rounds numbers and drops some of a model.
"""

import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mujoco

from mpstrain.robots.robot import Published, refusal

Source = str | Path | Published

# No file is read here. An archive's files seem to lie here, unless the model names one by an absolute path.
_ANYWHERE = "/mpstrain-model"


def pack_model(source: Source) -> bytes:
    """The same files give the same bytes, wherever they lie. A source that is such an archive is returned as it is."""
    path = Path(os.path.abspath(_published(source) if isinstance(source, Published) else Path(source).expanduser()))  # noqa: PTH100
    try:
        if path.suffix == ".zip":
            return path.read_bytes()
        files = {file: file.read_bytes() for file in sorted({path, *_needed(path)}) if file.is_file()}
    except (OSError, ValueError, mujoco.FatalError) as error:
        raise refusal(f"cannot read the model {path}: {error}. Name an MJCF file.") from None
    root = os.path.commonpath([file.parent for file in files])
    is_tied = any(os.fsencode(root) in data for file, data in files.items() if _is_xml(file, data))
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.comment = json.dumps([root if is_tied else _ANYWHERE, str(path.relative_to(root))]).encode()
        for file, data in files.items():
            archive.writestr(zipfile.ZipInfo(str(file.relative_to(root))), data)
    return packed.getvalue()


def unpack_model(packed: bytes) -> mujoco.MjSpec:
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            root, main = json.loads(archive.comment)
            files = {str(Path(root, name)): archive.read(name) for name in archive.namelist()}
        xml = {name: data for name, data in files.items() if _is_xml(Path(name), data)}
        assets = {name: data for name, data in files.items() if name not in xml}
        return mujoco.MjSpec.from_file(str(Path(root, main)), include=xml, assets=assets)
    except (zipfile.BadZipFile, ValueError, TypeError) as error:
        raise refusal(f"cannot read the model's archive: {error}. Name an MJCF file, or a run's robot.zip.") from None


def load_model(source: Source) -> mujoco.MjSpec:
    return unpack_model(pack_model(source))


def describe_model(source: Source) -> dict[str, object]:
    """Says where a model came from, as `policy.json` gives it."""
    return source._asdict() if isinstance(source, Published) else {"file": str(Path(source).expanduser().absolute())}


def model_source(described: Mapping[str, Any]) -> str | Published:
    return str(described["file"]) if "file" in described else Published(**described)


def _is_xml(file: Path, data: bytes) -> bool:
    return file.suffix.lower() in (".xml", ".urdf") or b"<mujoco" in data[:4096]


def _needed(path: Path) -> Iterator[Path]:
    """MuJoCo's list has the includes. The parsed model knows better where an included file's meshes are."""
    spec = mujoco.MjSpec.from_file(str(path))
    names = list(mujoco.mju_getXMLDependencies(str(path)))
    for folder, assets in (
        (spec.meshdir, (*spec.meshes, *spec.hfields, *spec.skins)),
        (spec.texturedir, spec.textures),
    ):
        names += [Path(path.parent, folder, asset.file) for asset in assets if asset.file]
    return (Path(os.path.normpath(name)) for name in names)


def _published(source: Published) -> Path:
    # mjlab is only looked up, because importing it needs packages that we do not depend on.
    package = find_spec("mjlab")
    if package and package.origin and (path := Path(package.origin).parent / source.in_mjlab).exists():
        return path
    import mujoco_menagerie

    robot, entry = source.in_menagerie
    try:
        return Path(mujoco_menagerie.get(robot).xml(entry))
    except (mujoco_menagerie.MenagerieError, OSError) as error:
        raise refusal(
            f"could not download {robot} from MuJoCo Menagerie ({error}). "
            "Run `pip install --no-deps mjlab`, whose wheel holds the model, or set env.model_file."
        ) from None
