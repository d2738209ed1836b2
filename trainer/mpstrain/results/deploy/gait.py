"""Measures how a robot steps, and judges that by the bar. docs/deploy.md gives each figure's unit and method."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

from mpstrain.config.keys import invalid
from mpstrain.robots import stance

SAMPLE_HZ = 100
# A foot that is up for less than this many seconds or metres has only bounced.
_SWING_S, _SWING_HEIGHT = 0.06, 0.005
_JITTER_HZ = 10

MAX_SLIP, MAX_JITTER = 0.12, 0.03
# The legs make most of the change. So a robot with fewer joints than the G1's 29 may have the same sum of squares.
MAX_TARGET_CHANGE, _OF_JOINTS = 0.09, 29
MAX_CADENCE_ERROR = 1 / 3
MIN_CLEARANCE, CLEARANCE_FROM_SPEED = 0.04, 0.5


class Gait(NamedTuple):
    # This is the share of the time for which some foot is off the floor.
    stepping: float
    # This is None for an export that does not say where on their bodies the feet are.
    slip: float | None
    target_change: float
    jitter: float
    swings_per_s: float
    clearance: float
    # This is the share of the time for which a part that is no foot is on the floor.
    stray_contact: float


class GaitRecorder:
    def __init__(self, model: mujoco.MjModel, facts: Mapping[str, Any]) -> None:
        self._model, self._facts = model, facts
        self._bodies = [mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, name) for name in facts["foot_bodies"]]
        if min(self._bodies) < 0:
            raise invalid(f"the model needs the bodies {', '.join(facts['foot_bodies'])}. Give another with --model.")
        self._is_ground = model.body_weldid[model.geom_bodyid] == 0
        self._soles = [stance.geoms_of(model, stance.sole_of(model, body)) for body in self._bodies]
        self._floor = int(np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE)[0])
        self._offsets = np.array(facts.get("foot_offsets", np.zeros((len(self._bodies), 3))))[..., None]
        self._samples: list[tuple[Any, ...]] = []

    def add(self, data: mujoco.MjData, targets: NDArray[np.float64]) -> None:
        """Takes one state, and the joints' latest targets. Call it `SAMPLE_HZ` times a second."""
        pairs = data.contact.geom
        touching = set(pairs[self._is_ground[pairs][:, ::-1]].tolist())
        down = [not touching.isdisjoint(sole) for sole in self._soles]
        heights = [0.0 if down[foot] else self._height(data, sole) for foot, sole in enumerate(self._soles)]
        places = data.xpos[self._bodies] + (data.xmat[self._bodies].reshape(-1, 3, 3) @ self._offsets)[..., 0]
        self._samples.append((down, heights, places[:, :2], targets, bool(touching.difference(*self._soles))))

    def gait(self) -> Gait:
        down, heights, places, targets, strays = map(np.array, zip(*self._samples, strict=True))
        speeds = np.linalg.norm(np.diff(places, axis=0), axis=2)[down[1:] & down[:-1]] * SAMPLE_HZ
        swings = [_peaks(*foot) for foot in zip(down.T, heights.T, strict=True)]
        control_hz = self._facts["control_hz"]
        targets = targets[:: SAMPLE_HZ // control_hz]
        power = np.square(np.abs(np.fft.rfft(targets - targets.mean(axis=0), axis=0))).sum(axis=1)
        is_fast = np.fft.rfftfreq(len(targets), 1 / control_hz) > _JITTER_HZ
        return Gait(
            stepping=float(1 - down.all(axis=1).mean()),
            slip=_mean(speeds) if "foot_offsets" in self._facts else None,
            target_change=math.sqrt(_mean(np.square(np.diff(targets, axis=0)))),
            jitter=float(power[is_fast].sum() / (power.sum() or 1)),
            swings_per_s=sum(map(len, swings)) * SAMPLE_HZ / len(down),
            clearance=min(_mean(np.array(peaks)) for peaks in swings),
            stray_contact=float(strays.mean()),
        )

    def _height(self, data: mujoco.MjData, sole: list[int]) -> float:
        return float(min((mujoco.mj_geomDistance(self._model, data, self._floor, g, 1, None) for g in sole), default=0))


def gait_misses(gait: Gait, command: NDArray[np.float64], facts: Mapping[str, Any]) -> list[str]:
    """Returns the names of the gait's figures that miss the bar."""
    joints = min(len(facts["joint_names"]), _OF_JOINTS)
    missed = {
        "slip": gait.slip is None or gait.slip > MAX_SLIP,
        "target_change": gait.target_change > MAX_TARGET_CHANGE * math.sqrt(_OF_JOINTS / joints),
        "stray_contact": gait.stray_contact > 0,
    }
    if not command.any():
        missed["stepping"] = gait.stepping > 0
    else:
        cadence = gait.swings_per_s / (facts["gait_hz"] * len(facts["foot_bodies"]))
        missed["jitter"] = gait.jitter > MAX_JITTER
        missed["swings_per_s"] = abs(cadence - 1) > MAX_CADENCE_ERROR
        missed["clearance"] = math.hypot(*command[:2]) >= CLEARANCE_FROM_SPEED and gait.clearance < MIN_CLEARANCE
    return [name for name, is_missed in missed.items() if is_missed]


def _peaks(down: NDArray[np.bool_], heights: NDArray[np.float64]) -> list[float]:
    """Returns the greatest height of each of one foot's swings."""
    spells = itertools.groupby(zip(down, heights, strict=True), key=lambda sample: sample[0])
    flights = [[height for _, height in samples] for is_down, samples in spells if not is_down]
    return [max(up) for up in flights if len(up) >= round(_SWING_S * SAMPLE_HZ) and max(up) >= _SWING_HEIGHT]


def _mean(values: NDArray[np.float64]) -> float:
    return float(values.mean()) if values.size else 0.0
