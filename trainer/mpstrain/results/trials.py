"""Tries commands on an exported policy with the controller of `sim2sim`, and judges the gait by the bar."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

from mpstrain.config.keys import invalid
from mpstrain.results import sim2sim
from mpstrain.results.scene import load_scene
from mpstrain.robots import stance
from mpstrain.robots.model_files import compile_spec

SAMPLE_HZ = 100
# A foot that is up for less than this many seconds or metres has only bounced.
_SWING_S, _SWING_HEIGHT = 0.06, 0.005
_JITTER_HZ = 10

# These are the bar. docs/robots.md gives each figure's unit and method.
MAX_ERROR = 0.15
MAX_SLIP, MAX_JITTER = 0.12, 0.03
# The legs make most of the change. So a robot with fewer joints than the G1's 29 may have the same sum of squares.
MAX_TARGET_CHANGE, _OF_JOINTS = 0.09, 29
MAX_CADENCE_ERROR = 1 / 3
MIN_CLEARANCE, CLEARANCE_FROM_SPEED = 0.04, 0.5
LATE_S = 0.02

# The robot has this long to get going before it is measured.
_SETTLE_S = 2.0
# It has fallen if it leans by more than this, or sinks below this share of its height at the start.
_MAX_TILT, _MIN_HEIGHT = math.radians(65), 0.35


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


class Trial(NamedTuple):
    """A trial that ends in a fall has no figures."""

    command: list[float]
    # These name the figures that miss the bar.
    misses: list[str]
    fell_at_s: float | None = None
    # This is when the robot fell in a second try, with the motors as late as the bar asks.
    fell_late_at_s: float | None = None
    # This is the mean of the speed forward, the speed to the left and the rate of turn, in the base's frame.
    motion: list[float] | None = None
    velocity_error: float | None = None
    yaw_rate_error: float | None = None
    # These are the figures of a `Gait`.
    stepping: float | None = None
    slip: float | None = None
    target_change: float | None = None
    jitter: float | None = None
    swings_per_s: float | None = None
    clearance: float | None = None
    stray_contact: float | None = None


def try_commands(
    policy: Path,
    commands: Sequence[Sequence[float]],
    seconds: float,
    delay_s: float,
    model_file: Path | None,
    run: Path | None = None,
) -> list[Trial]:
    """With no `commands`, it tries zero, each limit of the trained ranges alone, each corner, and half of each.

    `run` is the directory that the policy came from, if that is known.
    """
    facts = _facts(policy)
    model = compile_spec(load_scene(facts, model_file, run))
    try:
        return [
            _try(policy, model, np.array(command, float), seconds, delay_s)
            for command in commands or _usual_commands(facts["command_ranges"])
        ]
    except KeyError as error:
        raise invalid(
            f"the policy observes {error}, which this controller does not sense. "
            f"Copy {sim2sim.__file__}, and add that term to `sensed`."
        ) from None


def _facts(policy: Path) -> dict[str, Any]:
    fix = "Run `mpstrain export` on its run directory."
    try:
        facts: dict[str, Any] = json.loads(policy.with_suffix(".json").read_bytes())
        policy.stat()
    except OSError as error:
        raise invalid(f"cannot read {error.filename}: {error.strerror}. {fix}") from None
    except ValueError:
        raise invalid(f"{policy.with_suffix('.json')} is damaged. {fix}") from None
    if "gait_hz" not in facts:
        raise invalid(f"sim2sim is for a task that follows velocity commands, and {policy} is of another. Use `play`.")
    if "model" not in facts:
        raise invalid(f"{policy.with_suffix('.json')} is from an older mpstrain, and lacks facts of the robot. {fix}")
    return facts


def _usual_commands(ranges: Sequence[Sequence[float]]) -> list[tuple[float, ...]]:
    alone = [tuple(limit if at == part else 0.0 for at in range(3)) for part in range(3) for limit in ranges[part]]
    edge = [*alone, *itertools.product(*ranges)]
    return list(dict.fromkeys([(0.0, 0.0, 0.0), *edge, *(tuple(part / 2 for part in command) for command in edge)]))


def _try(policy: Path, model: mujoco.MjModel, command: sim2sim.Vector, seconds: float, delay_s: float) -> Trial:
    controller, motions = sim2sim.Controller(policy), []
    facts, recorder = controller.facts, GaitRecorder(model, controller.facts)
    axes, center = sim2sim.base_axes(facts), facts.get("base_center", np.zeros(3))
    for time, data in _samples(controller, model, command, seconds, delay_s):
        if has_fallen(data, facts):
            return Trial(command.tolist(), ["fall"], fell_at_s=time)
        if time > _SETTLE_S:
            velocity = data.qvel[:3] @ sim2sim.rotation_of_base(data) + np.cross(data.qvel[3:6], center)
            motions.append((*axes[:2] @ velocity, axes[2] @ data.qvel[3:6]))
            recorder.add(data, controller.targets)
    late = _samples(sim2sim.Controller(policy), model, command, seconds, LATE_S) if delay_s < LATE_S else ()
    fell_late = next((time for time, data in late if has_fallen(data, facts)), None)
    motion, figures = np.mean(motions, axis=0), recorder.gait()
    errors = {"velocity_error": math.dist(motion[:2], command[:2]), "yaw_rate_error": abs(motion[2] - command[2])}
    misses = [name for name, error in errors.items() if error > MAX_ERROR]
    misses += gait_misses(figures, sim2sim.outside_dead_band(command, facts), facts)
    misses += ["fall_when_late"] if fell_late else []
    return Trial(command.tolist(), misses, None, fell_late, motion.tolist(), **errors, **figures._asdict())


def _samples(
    controller: sim2sim.Controller, model: mujoco.MjModel, command: sim2sim.Vector, seconds: float, delay_s: float
) -> Iterator[tuple[float, mujoco.MjData]]:
    stride, steps = sim2sim.PHYSICS_HZ // SAMPLE_HZ, round((_SETTLE_S + seconds) * sim2sim.PHYSICS_HZ)
    states = itertools.islice(sim2sim.simulate(controller, model, command, delay_s), stride - 1, steps, stride)
    return ((count / SAMPLE_HZ, data) for count, data in enumerate(states, 1))


def has_fallen(data: mujoco.MjData, facts: dict[str, Any]) -> bool:
    up, at_start, center = (
        sim2sim.rotation_of_base(data)[2],
        sim2sim.base_axes(facts)[2],
        facts.get("base_center", [0] * 3),
    )
    has_sunk = data.qpos[2] + up @ center < _MIN_HEIGHT * (facts["start_height"] + at_start @ center)
    return bool(has_sunk or up @ at_start < math.cos(_MAX_TILT))
