"""Rewrites a URDF file so that MuJoCo reads it as its maker meant, and finds the meshes that it names."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from mpstrain.robots.robot import refusal

_READABLE = (".stl", ".obj")
_LEAST_INERTIA = 1e-12


def rewritten(path: Path) -> dict[str, bytes]:
    """Returns the robot and its meshes by name, as files of one folder. The robot comes first."""
    robot, meshes = ElementTree.parse(path).getroot(), dict[Path, str]()
    own = robot.find("mujoco/compiler")
    meshdir = "" if own is None else own.get("meshdir", "")
    for inertia in robot.findall("link/inertial/inertia"):
        _make_possible(inertia)
    for link in robot.findall("link"):
        for shape in [*link.findall("visual"), *link.findall("collision")]:
            # MuJoCo wants each name once, and URDF does not.
            shape.attrib.pop("name", None)
            if (mesh := shape.find("geometry/mesh")) is None:
                continue
            if file := _find(mesh.get("filename", ""), path.parent, meshdir):
                mesh.set("filename", meshes.setdefault(file, f"mesh{len(meshes)}{file.suffix.lower()}"))
            elif shape.tag == "visual":
                link.remove(shape)
            else:
                raise refusal(
                    f"the link {link.get('name')} of {path} collides as {mesh.get('filename')}, which is not found as "
                    "STL or OBJ. Put such a file of that name there."
                )
    for extension in robot.findall("mujoco"):
        robot.remove(extension)
    # Left to itself, MuJoCo would merge each foot into its shin.
    kept = {"fusestatic": "false", "discardvisual": "false", "balanceinertia": "true"}
    ElementTree.SubElement(ElementTree.SubElement(robot, "mujoco"), "compiler", kept)
    _set_free(robot)
    return {"robot.urdf": ElementTree.tostring(robot)} | {name: file.read_bytes() for file, name in meshes.items()}


def _make_possible(inertia: ElementTree.Element) -> None:
    """Makers give small parts an inertia that no body can have, such as one number six times. MuJoCo refuses those."""
    names = [["ixx", "ixy", "ixz"], ["ixy", "iyy", "iyz"], ["ixz", "iyz", "izz"]]
    matrix = np.array([[float(inertia.get(name, 0)) for name in row] for row in names])
    if matrix.any() and np.linalg.eigvalsh(matrix).min() < _LEAST_INERTIA:
        moments = {names[at][at]: str(max(matrix[at, at], _LEAST_INERTIA)) for at in range(3)}
        inertia.attrib |= {"ixy": "0", "ixz": "0", "iyz": "0", **moments}


def _find(name: str, folder: Path, meshdir: str) -> Path | None:
    """A name such as package://robot/meshes/a.dae is looked for from each folder above, and as STL and OBJ."""
    given = Path(name.rpartition("://")[2])
    places = [folder / given, folder / meshdir / given.name]
    if name.startswith("package://"):
        places += [above.joinpath(*given.parts[skip:]) for above in (folder, *folder.parents) for skip in (1, 0)]
    suffixes = [suffix for suffix in (given.suffix, *_READABLE, ".STL") if suffix.lower() in _READABLE]
    files = (place.parent / (given.stem + suffix) for suffix in suffixes for place in places)
    return next((file for file in files if file.is_file()), None)


def _set_free(robot: ElementTree.Element) -> None:
    """URDF leaves it to the simulator whether the root link can move, or bolts that to a link called world."""
    joints = robot.findall("joint")
    if any(joint.get("type") == "floating" for joint in joints):
        return
    children = {child.get("link") for child in robot.findall("joint/child")}
    root = next((name for link in robot.findall("link") if (name := link.get("name")) not in children), None)
    if root == "world":
        for joint in joints:
            if joint.find("parent[@link='world']") is not None:
                joint.set("type", "floating")
    elif root:
        ElementTree.SubElement(robot, "link", name="world")
        joint = ElementTree.SubElement(robot, "joint", name="floating_base", type="floating")
        ElementTree.SubElement(joint, "parent", link="world")
        ElementTree.SubElement(joint, "child", link=root)
