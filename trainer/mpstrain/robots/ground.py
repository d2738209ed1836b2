"""Makes the floor, joins the fixed geoms of a robot's own model file to it, and measures the ground's height."""

import copy
from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

FLOOR = "floor"
_MAP_POINTS, _PROFILE_POINTS = 401, 10_001
_EVERY_BIT = 2**31 - 1
_DOWN = np.array([0.0, 0.0, -1.0])


class HeightMap(NamedTuple):
    """Holds the ground's height on a grid from the corner `low` to the corner `high`. Its rows run along x."""

    heights: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


def lay_floor(spec: mujoco.MjSpec, *, visible: bool, self_friction: bool) -> None:
    """Replaces the model's planes with one floor, which gives its contacts their friction."""
    planes = [geom for geom in spec.geoms if geom.type == mujoco.mjtGeom.mjGEOM_PLANE]
    renamed = {FLOOR: f"own_{FLOOR}"} | {plane.name: FLOOR for plane in planes}
    for pair in spec.pairs:
        pair.geomname1, pair.geomname2 = (renamed.get(name, name) for name in (pair.geomname1, pair.geomname2))
    for plane in planes:
        spec.delete(plane)
    robots = _base(spec).find_all("geom")
    for geom in spec.geoms:
        geom.name = renamed.get(geom.name, geom.name) if geom.name else ""
        # Of two geoms that touch, the one with the higher priority gives the contact its friction.
        if geom not in robots:
            geom.priority = max(geom.priority, 1)
        elif geom.priority <= 1 and not self_friction:
            geom.condim = 1
    floor = spec.worldbody.add_geom(
        name=FLOOR, type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1), priority=1, contype=1, conaffinity=1, condim=3
    )
    if visible:
        _decorate(spec, floor)


def yield_to_priorities(spec: mujoco.MjSpec) -> None:
    """Puts those of the robot's geoms that have a priority above the ground's, so that they keep their friction."""
    for geom in _base(spec).find_all("geom"):
        geom.priority += geom.priority > 0


def meet_every_geom(spec: mujoco.MjSpec) -> None:
    """Makes all the ground one body, which collides on any bit."""
    base = _base(spec)
    robots = base.find_all("geom")
    for geom in spec.geoms:
        if geom not in robots and (geom.contype or geom.conaffinity):
            geom.contype = geom.conaffinity = _EVERY_BIT
    while fixed := [b for b in spec.worldbody.bodies if b != base and any(g.contype for g in b.find_all("geom"))]:
        fixed[0].to_frame()


def _base(spec: mujoco.MjSpec) -> mujoco.MjsBody:
    return next(joint.parent for joint in spec.joints if joint.type == mujoco.mjtJoint.mjJNT_FREE)


def colliders(model: mujoco.MjModel) -> list[int]:
    """Returns the robot's geoms that can touch the floor."""
    floor = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE)[0]
    bits = model.geom_contype & model.geom_conaffinity[floor] | model.geom_conaffinity & model.geom_contype[floor]
    bits[model.pair_geom1[model.pair_geom2 == floor]] = bits[model.pair_geom2[model.pair_geom1 == floor]] = 1
    found: list[int] = np.flatnonzero((bits != 0) & (model.body_weldid[model.geom_bodyid] != 0)).tolist()
    return found


def fixtures(model: mujoco.MjModel) -> NDArray[np.intp]:
    """Returns the fixed geoms that a robot can run into, other than a flat floor."""
    is_fixed = model.body_weldid[model.geom_bodyid] == 0
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    return np.flatnonzero(is_fixed & collides & (model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE))


def lower_floor_beneath_own_ground(spec: mujoco.MjSpec, model: mujoco.MjModel) -> bool:
    """If the model brings a ground for the robot to start on, moves the floor under it and returns true."""
    if not len(fixtures(model)):
        return False
    low, high = _bounds(model)
    if np.isnan(_cast(model, np.zeros((1, 2)), high[2])[0]):
        return False
    spec.geom(FLOOR).pos[2] = min(0.0, low[2])
    return True


def height_map(model: mujoco.MjModel, *, along_x_only: bool) -> HeightMap | None:
    """Measures the ground from above. Returns None if there is only a flat floor."""
    if not len(fixtures(model)):
        return None
    low, high = _bounds(model)
    # The outermost points lie just beside the fixtures, so that all beyond them has the floor's height.
    margin = (high - low)[:2] / (_MAP_POINTS - 1)
    corners = low[:2] - margin, high[:2] + margin
    x, y = np.meshgrid(*np.linspace(*corners, _MAP_POINTS + 2).T)
    if along_x_only:
        x, y = np.meshgrid(np.linspace(*corners, _PROFILE_POINTS)[:, 0], [0.0])
    heights = _cast(model, np.stack((x.ravel(), y.ravel()), axis=1), high[2])
    return HeightMap(np.fmax(heights, model.geom(FLOOR).pos[2]).reshape(x.shape), *corners)


def _bounds(model: mujoco.MjModel) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    data, geoms = mujoco.MjData(model), fixtures(model)
    mujoco.mj_kinematics(model, data)
    turns, boxes = data.geom_xmat[geoms].reshape(-1, 3, 3), model.geom_aabb[geoms, :, None]
    centers = data.geom_xpos[geoms] + (turns @ boxes[:, :3])[..., 0]
    reaches = (np.abs(turns) @ boxes[:, 3:])[..., 0]
    return (centers - reaches).min(axis=0), (centers + reaches).max(axis=0)


def _cast(model: mujoco.MjModel, points: NDArray[np.float64], top: float) -> NDArray[np.float64]:
    """Returns the height of the fixtures at each point of the plane, and NaN where there is none."""
    geoms, model = fixtures(model), copy.copy(model)
    # A ray sees only the groups that it is told to, and nothing that is transparent.
    model.geom_group, model.geom_matid, model.geom_rgba = 1, -1, 1
    model.geom_group[geoms] = 0
    data, groups = mujoco.MjData(model), np.array([1, 0, 0, 0, 0, 0], np.uint8)
    mujoco.mj_kinematics(model, data)
    starts = np.column_stack((points, np.full(len(points), top + 1)))
    distances = np.array([mujoco.mj_ray(model, data, start, _DOWN, groups, True, -1, None) for start in starts])
    return np.where(distances < 0, np.nan, top + 1 - distances)


def _decorate(spec: mujoco.MjSpec, floor: mujoco.MjsGeom) -> None:
    tiles = {"width": 256, "height": 256, "rgb1": (0.3, 0.4, 0.5), "rgb2": (0.2, 0.3, 0.4)}
    spec.add_texture(
        name="tiles",
        type=mujoco.mjtTexture.mjTEXTURE_2D,
        builtin=mujoco.mjtBuiltin.mjBUILTIN_CHECKER,
        **tiles,
    )
    material = spec.add_material(name="tiles", texuniform=True, texrepeat=(2, 2))
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "tiles"
    floor.material = "tiles"
    if not spec.lights:
        spec.worldbody.add_light(type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, dir=(0.3, 0.2, -1), castshadow=False)
    # MuJoCo hides the groups from 3 on, where models keep the geoms that collide. Some have no others.
    robots = _base(spec).find_all("geom")
    if all(geom.group >= 3 for geom in robots):
        for geom in robots:
            geom.group = 0
