"""Builds uneven ground: random bumps, or a course of ridges that are stairs or slopes and grow from level to level.

The ridges lie across the x axis. Each is a way up, a landing and a way down, and a landing's length of floor follows.
"""

import math

import mujoco
import numpy as np

from mpstrain.config.task_options import VelocityOptions
from mpstrain.robots.ground import FLOOR

# The bumps reach this many metres from the origin, and so do the ridges along y.
REACH = 25.0
_BUMP_WIDTH = 0.25
_SPARE_BIT = 2**30
LEVELS, _RIDGES_A_LEVEL, _STEPS = 4, 2, 5
# The last level is twice as long, so that a robot which starts in it does not soon walk off the course.
_LEVEL_OF_RIDGE = [min(ridge // _RIDGES_A_LEVEL, LEVELS - 1) for ridge in range((LEVELS + 1) * _RIDGES_A_LEVEL)]


def starts(options: VelocityOptions) -> list[list[float]]:
    """Returns a row for each level of the ridges, with the x of the level places where an episode may start."""
    places = np.arange(2 * LEVELS * _RIDGES_A_LEVEL).reshape(LEVELS, -1) * 2 * _run(options)
    rows: list[list[float]] = places.tolist()
    return rows


def build(spec: mujoco.MjSpec, options: VelocityOptions) -> None:
    if options.terrain == "rough":
        _roughen(spec, options.terrain_height)
        return
    # What a model pairs with the floor must meet the ridges too.
    for pair in spec.pairs:
        if FLOOR in (pair.geomname1, pair.geomname2):
            spec.geom(pair.geomname2 if pair.geomname1 == FLOOR else pair.geomname1).conaffinity |= _SPARE_BIT
    for ridge, level in enumerate(_LEVEL_OF_RIDGE):
        middle, share = (4 * ridge + 2) * _run(options), (level + 1) / LEVELS
        if options.terrain == "stairs" or (options.terrain == "mixed" and ridge % 2):
            for step in range(_STEPS):
                half_length = 1.5 * _run(options) - step * options.stair_depth
                _add_slab(spec, middle, (step + 1) * share * options.stair_height, half_length, shade=step % 2)
        else:
            run, rise = _run(options), _run(options) * share * options.slope
            _add_slab(spec, middle, rise, run / 2, shade=0)
            for side in (-1, 1):
                pitch = side * math.atan2(rise, run)
                _add_slab(spec, middle + side * run, rise / 2, math.hypot(run, rise) / 2, shade=1, pitch=pitch)


def _run(options: VelocityOptions) -> float:
    """Returns the length of a way up, which is also that of a landing."""
    return (_STEPS - 1) * options.stair_depth


def _add_slab(spec: mujoco.MjSpec, x: float, z: float, half_length: float, shade: int, pitch: float = 0) -> None:
    """Adds a box of the floor's make, whose upper face has its middle at x and z."""
    floor, half_thickness = spec.geom(FLOOR), 0.1 if pitch else z / 2
    spec.worldbody.add_geom(
        type=mujoco.mjtGeom.mjGEOM_BOX,
        size=(half_length, REACH, half_thickness),
        pos=(x - half_thickness * math.sin(pitch), 0, z - half_thickness * math.cos(pitch)),
        quat=(math.cos(pitch / 2), 0, math.sin(pitch / 2), 0),
        rgba=(*[0.6 - 0.15 * shade] * 3, 1),
        group=0,
        **{name: getattr(floor, name) for name in ("priority", "contype", "conaffinity", "condim")},
    )


def _roughen(spec: mujoco.MjSpec, height: float) -> None:
    """Turns the floor into random bumps from 0 to `height`. They are the same in every run."""
    points = round(2 * REACH / _BUMP_WIDTH) + 1
    bumps = np.random.default_rng(0).random(points * points)
    spec.add_hfield(name=FLOOR, size=(REACH, REACH, height, 0.5), nrow=points, ncol=points, userdata=bumps)
    floor = spec.geom(FLOOR)
    floor.type, floor.hfieldname = mujoco.mjtGeom.mjGEOM_HFIELD, FLOOR
