"""Makes what a robot stands on: a floor, rough terrain, or the fixed geoms of its own model file."""

import copy
from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

FLOOR = "floor"
# Rough terrain is a square of random heights that reaches this many metres from the origin, with a height each cell.
ROUGH_REACH, _ROUGH_CELL = 25.0, 0.25
_MAP_POINTS = 401
_DOWN = np.array([0.0, 0.0, -1.0])


class HeightMap(NamedTuple):
    """Holds the ground's height on a grid from the corner `low` to the corner `high`. Its rows run along x."""

    heights: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]


def lay_floor(spec: mujoco.MjSpec, base: mujoco.MjsBody, *, visible: bool) -> None:
    """Replaces the model's planes with one floor. Only the ground has friction: a robot's parts slide on each other."""
    planes = [geom for geom in spec.geoms if geom.type == mujoco.mjtGeom.mjGEOM_PLANE]
    renamed = {FLOOR: f"own_{FLOOR}"} | {plane.name: FLOOR for plane in planes}
    for pair in spec.pairs:
        pair.geomname1, pair.geomname2 = (renamed.get(name, name) for name in (pair.geomname1, pair.geomname2))
    for plane in planes:
        spec.delete(plane)
    robots = base.find_all("geom")
    for geom in spec.geoms:
        geom.name = renamed.get(geom.name, geom.name) if geom.name else ""
        # Of two geoms that touch, the one with the higher priority gives the contact its friction.
        if geom not in robots:
            geom.priority = max(geom.priority, 1)
        elif geom.priority <= 1:
            geom.condim = 1
    floor = spec.worldbody.add_geom(
        name=FLOOR, type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1), priority=1, contype=1, conaffinity=1, condim=3
    )
    if visible:
        _decorate(spec, floor)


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


def roughen(spec: mujoco.MjSpec, height: float) -> None:
    """Turns the floor into random bumps from 0 to `height`. They are the same in every run."""
    points = round(2 * ROUGH_REACH / _ROUGH_CELL) + 1
    bumps = np.random.default_rng(0).random(points * points)
    spec.add_hfield(name=FLOOR, size=(ROUGH_REACH, ROUGH_REACH, height, 0.5), nrow=points, ncol=points, userdata=bumps)
    floor = spec.geom(FLOOR)
    floor.type, floor.hfieldname = mujoco.mjtGeom.mjGEOM_HFIELD, FLOOR


def height_map(model: mujoco.MjModel) -> HeightMap | None:
    """Measures the ground from above. Returns None if there is only a flat floor."""
    if not len(fixtures(model)):
        return None
    low, high = _bounds(model)
    # The outermost points lie just beside the fixtures, so that all beyond them has the floor's height.
    margin = (high - low)[:2] / (_MAP_POINTS - 1)
    corners = low[:2] - margin, high[:2] + margin
    x, y = np.meshgrid(*np.linspace(*corners, _MAP_POINTS + 2).T)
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
