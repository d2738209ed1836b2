"""Reads from a robot in its standing pose which way it faces, where its middle is, and where its feet touch."""

from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

from mpstrain.robots import ground
from mpstrain.robots.robot import Robot, refusal

Floats = NDArray[np.float64]

AXES = {sign + name: int(f"{sign}1") * axis for sign in ("", "-") for name, axis in zip("xyz", np.eye(3), strict=True)}
# A point that is farther from a sole than this share of the robot's height is no foot.
_FAR_FROM_THE_SOLE = 0.25
_ROUND = (mujoco.mjtGeom.mjGEOM_SPHERE.value, mujoco.mjtGeom.mjGEOM_CAPSULE.value)


class Foot(NamedTuple):
    body: int
    # This is the foot's place in its body's frame.
    offset: Floats
    # This is its place beside the base's middle, in the standing pose.
    stance: Floats
    # This is 1 on the left and -1 on the right. A compiled step cannot take a number out of a NumPy array.
    side: float
    # This is its height when the robot stands.
    rest_height: float
    # The contacts of this body, and of those that hang from it, are the foot's.
    sole: int


def base_axes(model: mujoco.MjModel, robot: Robot) -> Floats:
    """Returns forward, left and up as rows, in the base's frame. Up is the base's axis that the file has uppermost."""
    placed = np.zeros(9)
    mujoco.mju_quat2Mat(placed, model.qpos0[3:7])
    up = max(AXES.values(), key=lambda axis: placed[6:] @ axis)
    given = "x" if robot.forward is None else robot.forward
    forward = np.array(AXES.get(given.lstrip("+"), ()) if isinstance(given, str) else given, float)
    if forward.shape != (3,) or not np.linalg.norm(left := np.cross(up, forward)) > 1e-6:
        raise refusal(
            f"the robot {robot.name} cannot face along {given!r:.80}, since {axis_name(up)} is up in its base's frame. "
            'Set its `forward` to a level direction of that frame, such as "-y" or (0, -1, 0).'
        )
    left /= np.linalg.norm(left)
    return np.array([np.cross(left, up), left, up])


def axis_name(direction: Floats) -> str:
    """Returns a direction as `Robot.forward` takes it."""
    near = (f'"{name}"' for name, axis in AXES.items() if direction @ axis > 0.98)
    return next(near, str(tuple((direction.round(2) + 0.0).tolist())))


def heights(model: mujoco.MjModel, data: mujoco.MjData) -> dict[int, float]:
    """Returns the height above the floor of each of the robot's geoms that can touch it."""
    floor = model.geom(ground.FLOOR).id
    return {geom: mujoco.mj_geomDistance(model, data, floor, geom, 1e6, None) for geom in ground.colliders(model)}


def hangs_from(model: mujoco.MjModel, body: int, top: int) -> bool:
    return body == top or (body > top and hangs_from(model, model.body_parentid[body], top))


def geoms_of(model: mujoco.MjModel, top: int) -> list[int]:
    return [geom for geom in ground.colliders(model) if hangs_from(model, model.geom_bodyid[geom], top)]


def locate(model: mujoco.MjModel, robot: Robot, foot: str) -> tuple[int, Floats, int]:
    """Returns a foot's body, its place in that body, and its sole."""
    site, body, geom = (
        mujoco.mj_name2id(model, kind, foot)
        for kind in (mujoco.mjtObj.mjOBJ_SITE, mujoco.mjtObj.mjOBJ_BODY, mujoco.mjtObj.mjOBJ_GEOM)
    )
    if site >= 0:
        body, offset = model.site_bodyid[site], model.site_pos[site].copy()
    elif body >= 0:
        offset = np.zeros(3)
    elif geom >= 0:
        body, offset = model.geom_bodyid[geom], model.geom_pos[geom].copy()
    else:
        raise refusal(
            f"the model of {robot.name} has no site or body {foot}. In `feet`, choose among {body_names(model)}."
        )
    if not geoms_of(model, sole := sole_of(model, body)):
        raise refusal(
            f"the foot {foot} cannot touch the floor, so the robot would fall through it. Give the foot a geom "
            "that collides, or use the scene file that pairs the feet with a floor."
        )
    return int(body), offset, sole


def sole_of(model: mujoco.MjModel, body: int) -> int:
    """A foot's body may only mark a place, and then the body that it is fixed to touches for it."""
    while not geoms_of(model, body) and model.body_weldid[body] != body:
        body = model.body_parentid[body]
    return int(body)


def body_names(model: mujoco.MjModel) -> str:
    return ", ".join(model.body(index).name for index in range(1, model.nbody))


def middle(model: mujoco.MjModel, data: mujoco.MjData, soles_z: float) -> Floats:
    """Returns the point that stands for the base: its origin or, if that lies far off, its centre of mass."""
    base = model.jnt_bodyid[0]
    rigid = model.body_weldid == base
    center: Floats = np.average(data.xipos[rigid], axis=0, weights=model.body_mass[rigid] + 1e-12)
    on_the_base = rigid[model.body_parentid[model.jnt_bodyid]]
    corners, origin = np.vstack((center, data.xanchor[on_the_base])), data.xpos[base].copy()
    off = np.linalg.norm(origin - origin.clip(corners.min(axis=0), corners.max(axis=0)))
    return center if off > (center[2] - soles_z) / 2 else origin


def point_of_foot(
    model: mujoco.MjModel, data: mujoco.MjData, body: int, offset: Floats, sole: int, robots_height: float
) -> Floats:
    """Returns the offset as it is, unless it is far from where the foot touches. Then it returns that place."""
    height_of, line, turn = heights(model, data), np.zeros(6), data.xmat[body].reshape(3, 3)
    geom = min(geoms_of(model, sole), key=height_of.__getitem__)
    named, far = data.xpos[body] + turn @ offset, _FAR_FROM_THE_SOLE * robots_height
    beside = np.linalg.norm(named - data.geom_xpos[geom]) - model.geom_rbound[geom]
    if max(abs(named[2] - height_of[geom]), beside) <= far:
        return offset
    mujoco.mj_geomDistance(model, data, model.geom(ground.FLOOR).id, geom, 1e6, line)
    # A round foot rolls about its centre.
    point = *line[3:5], height_of[geom] + model.geom_size[geom, 0] * (model.geom_type[geom] in _ROUND)
    found: Floats = turn.T @ (point - data.xpos[body])
    return found
