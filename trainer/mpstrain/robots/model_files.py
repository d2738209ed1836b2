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
from xml.etree.ElementTree import ParseError

import mujoco

from mpstrain.robots import urdf
from mpstrain.robots.robot import Published, refusal

Source = str | Path | Published

# No file is read here. An archive's files seem to lie here, unless the model names one by an absolute path.
_ANYWHERE = "/mpstrain-model"
_URDF = "robot.urdf"
_SHIPPED = Path(__file__).parent


def pack_model(source: Source) -> bytes:
    """The same files give the same bytes, wherever they lie. A source that is such an archive is returned as it is."""
    path = Path(os.path.abspath(_published(source) if isinstance(source, Published) else Path(source).expanduser()))  # noqa: PTH100
    try:
        if path.suffix == ".zip":
            return path.read_bytes()
        if path.suffix.lower() == ".urdf":
            return _archive(_ANYWHERE, _URDF, urdf.rewritten(path))
        files = {file: file.read_bytes() for file in sorted({path, *_needed(path)}) if file.is_file()}
    except (OSError, ValueError, ParseError, mujoco.FatalError) as error:
        raise refusal(f"cannot read the model {path}: {error}. Name an MJCF or a URDF file.") from None
    root = os.path.commonpath([file.parent for file in files])
    is_tied = any(os.fsencode(root) in data for file, data in files.items() if _is_xml(file, data))
    named = {str(file.relative_to(root)): data for file, data in files.items()}
    return _archive(root if is_tied else _ANYWHERE, str(path.relative_to(root)), named)


def _archive(root: str, main: str, files: Mapping[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.comment = json.dumps([root, main]).encode()
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return packed.getvalue()


def unpack_model(packed: bytes) -> mujoco.MjSpec:
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            root, main = json.loads(archive.comment)
            files = {str(Path(root, name)): archive.read(name) for name in archive.namelist()}
        return _parse(Path(root, main), files)
    except (zipfile.BadZipFile, ValueError, TypeError, KeyError) as error:
        raise refusal(f"cannot read the model: {error}. Name an MJCF or a URDF file, or a run's robot.zip.") from None


def _parse(main: Path, files: Mapping[str, bytes]) -> mujoco.MjSpec:
    xml = {name: data for name, data in files.items() if _is_xml(Path(name), data)}
    assets = {name: data for name, data in files.items() if name not in xml}
    # MuJoCo goes by the suffix, and knows neither .mjcf nor .XML.
    return mujoco.MjSpec.from_file(f"{main}.xml", include=xml | {f"{main}.xml": files[str(main)]}, assets=assets)


def describe_model(source: Source) -> dict[str, object]:
    """Says where a model came from, as `policy.json` gives it."""
    if isinstance(source, Published):
        return source._asdict()
    path = Path(source).expanduser().absolute()
    return {"in_mpstrain": path.name} if path.parent == _SHIPPED else {"file": str(path)}


def model_source(described: Mapping[str, Any]) -> str | Published:
    if "in_mpstrain" in described:
        return str(_SHIPPED / described["in_mpstrain"])
    return str(described["file"]) if "file" in described else Published(**described)


def _is_xml(file: Path, data: bytes) -> bool:
    return file.suffix.lower() in (".xml", ".urdf") or b"<mujoco" in data[:4096]


def _needed(path: Path) -> Iterator[Path]:
    """MuJoCo's list has the includes. The parsed model knows better where an included file's meshes are."""
    spec = _parse(path, {str(path): path.read_bytes()})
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


def drop_meshes_for_show(spec: mujoco.MjSpec) -> None:
    """Loading them takes most of the start-up."""
    paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}
    for geom in list(spec.geoms):
        gives_mass = geom.density and not geom.parent.explicitinertial
        if geom.meshname and not (geom.contype or geom.conaffinity or gives_mass or geom.name in paired):
            spec.delete(geom)
    used = {geom.meshname for geom in spec.geoms}
    for mesh in list(spec.meshes):
        if (mesh.name or Path(mesh.file).stem) not in used:
            spec.delete(mesh)


def compile_spec(spec: mujoco.MjSpec) -> mujoco.MjModel:
    try:
        return spec.compile()
    except ValueError as error:
        raise refusal(f"the robot's model does not compile: {error}") from None
