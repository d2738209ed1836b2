"""Tries each command or each clip once, and judges the result by the bar."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import mujoco
import numpy as np

from mpstrain.results.deploy.controller import Vector, matrix, outside_dead_band
from mpstrain.results.deploy.gait import SAMPLE_HZ, GaitRecorder, gait_misses
from mpstrain.results.deploy.simulation import PHYSICS_HZ, Conditions, Simulation
from mpstrain.results.deploy.subject import Subject
from mpstrain.results.deploy.tracking import Clip, Kinematics, heading

MAX_ERROR, LATE_MS = 0.15, 20
# The robot has this long to get going before it is measured.
SETTLE_S = 2.0
# A robot has lost its clip if its anchor is too high or low by this share of its height, or if the vertical part of the
# anchor's z axis is off by this much.
_LOST_HEIGHT, _LOST_TILT = 0.4, 0.8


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
    # These are the figures of `Limits`.
    torque_share: float | None = None
    torque_joint: str | None = None
    joint_margin: float | None = None
    margin_joint: str | None = None


class ClipTrial(NamedTuple):
    # This counts from 1.
    clip: int
    # The robot starts as the `clip` does, or `standing` in its controller's pose.
    start: str
    seconds: float
    misses: list[str]
    fell_at_s: float | None = None
    fell_late_at_s: float | None = None
    body_error: float | None = None
    joint_error: float | None = None
    torque_share: float | None = None
    torque_joint: str | None = None
    joint_margin: float | None = None
    margin_joint: str | None = None


def usual_commands(ranges: Sequence[Sequence[float]]) -> list[tuple[float, ...]]:
    """Returns zero, each limit of the ranges alone, each corner, and half of each."""
    alone = [tuple(limit if at == part else 0.0 for at in range(3)) for part in range(3) for limit in ranges[part]]
    edge = [*alone, *itertools.product(*ranges)]
    return list(dict.fromkeys([(0.0, 0.0, 0.0), *edge, *(tuple(part / 2 for part in command) for command in edge)]))


def try_commands(
    subject: Subject, commands: Sequence[Sequence[float]], seconds: float, conditions: Conditions
) -> list[Trial]:
    commands = commands or usual_commands(subject.facts["command_ranges"])
    return [_try_command(subject, np.array(command, float), SETTLE_S + seconds, conditions) for command in commands]


def _try_command(subject: Subject, command: Vector, seconds: float, conditions: Conditions) -> Trial:
    def commanded(conditions: Conditions) -> Simulation:
        simulation = Simulation(subject.new_client(None), subject.facts, subject.model, conditions)
        simulation.command = command
        return simulation

    simulation, motions, recorder = commanded(conditions), [], GaitRecorder(subject.model, subject.facts)
    for time in samples(simulation, seconds, SAMPLE_HZ):
        if simulation.has_fallen():
            return Trial(command.tolist(), ["fall"], fell_at_s=time)
        if time > SETTLE_S:
            motions.append(simulation.motion())
            recorder.add(simulation.data, simulation.targets)
    fell_late = None
    if conditions.delay_ms < LATE_MS:
        late = commanded(replace(conditions, delay_ms=LATE_MS))
        fell_late = next((time for time in samples(late, seconds, SAMPLE_HZ) if late.has_fallen()), None)
    motion, gait = np.mean(motions, axis=0), recorder.gait()
    errors = steering_errors(motion, command)
    misses = [name for name, error in errors.items() if error > MAX_ERROR]
    misses += gait_misses(gait, outside_dead_band(command, subject.facts), subject.facts)
    misses += ["fall_when_late"] if fell_late else []
    figures: dict[str, Any] = errors | gait._asdict() | simulation.limits()._asdict()
    return Trial(command.tolist(), misses, None, fell_late, motion.tolist(), **figures)


def steering_errors(motion: Vector, command: Vector) -> dict[str, float]:
    return {"velocity_error": math.dist(motion[:2], command[:2]), "yaw_rate_error": float(abs(motion[2] - command[2]))}


def try_clips(subject: Subject, conditions: Conditions) -> list[ClipTrial]:
    trials = []
    for (number, clip), start in itertools.product(enumerate(subject.clips, 1), ("clip", "standing")):
        known = number, start, (len(clip.angles) - 1) / subject.facts["control_hz"]
        simulation, fell, errors = follow(subject, clip, conditions, from_standing=start == "standing")
        if fell:
            trials.append(ClipTrial(*known, ["fall"], fell))
            continue
        late = replace(conditions, delay_ms=LATE_MS)
        is_late = conditions.delay_ms >= LATE_MS
        fell = None if is_late else follow(subject, clip, late, from_standing=start == "standing")[1]
        figures: dict[str, Any] = errors | simulation.limits()._asdict()
        trials.append(ClipTrial(*known, ["fall_when_late"] if fell else [], None, fell, **figures))
    return trials


def follow(
    subject: Subject, clip: Clip, conditions: Conditions, seed: int = 0, *, from_standing: bool = False
) -> tuple[Simulation, float | None, dict[str, float]]:
    """Plays the clip to its end. Returns the simulation, the time at which the robot fell, and the mean errors."""
    facts, control_hz = subject.facts, subject.facts["control_hz"]
    simulation = Simulation(subject.new_client(clip), facts, subject.model, conditions, seed)
    data, kinematics, errors = simulation.data, Kinematics(subject.model, facts), []
    _place(simulation, clip, control_hz, from_standing)
    for number, time in enumerate(samples(simulation, (len(clip.angles) - 1) / control_hz, control_hz), 1):
        frame, angles = clip.frame(number), data.qpos[simulation.angles]
        wanted_turn, wanted = kinematics.of(*frame[:3])
        found_turn, found = kinematics.of(data.qpos[:3], data.qpos[3:7], angles)
        is_too_far = abs(wanted[0, 2] - found[0, 2]) > _LOST_HEIGHT * facts["start_height"]
        if is_too_far or abs(wanted_turn[2, 2] - found_turn[2, 2]) > _LOST_TILT:
            return simulation, time, {}
        # The policy cannot know where on the floor it is, so the clip is moved to where the robot stands and faces.
        moved = (wanted - wanted[0]) @ heading(found_turn @ wanted_turn.T).T + (*found[0, :2], wanted[0, 2])
        errors.append((np.linalg.norm(moved - found, axis=1).mean(), np.abs(angles - frame.angles).mean()))
    return simulation, None, dict(zip(("body_error", "joint_error"), np.mean(errors, axis=0).tolist(), strict=True))


def _place(simulation: Simulation, clip: Clip, control_hz: int, from_standing: bool) -> None:
    data, first, second = simulation.data, clip.frame(0), clip.frame(1)
    if from_standing:
        turn = heading(matrix(first.orientation) @ matrix(data.qpos[3:7]).T) @ matrix(data.qpos[3:7])
        mujoco.mju_mat2Quat(data.qpos[3:7], turn.ravel())
        return
    data.qpos[:3], data.qpos[3:7], data.qpos[simulation.angles] = first[:3]
    mujoco.mju_subQuat(data.qvel[3:6], second.orientation, first.orientation)
    data.qvel[:3] = second.position - first.position
    data.qvel[:6] *= control_hz
    data.qvel[simulation.speeds] = first.speeds


def samples(simulation: Simulation, seconds: float, hz: int) -> Iterator[float]:
    stride = PHYSICS_HZ // hz
    return itertools.islice(simulation.steps(), stride - 1, round(seconds * PHYSICS_HZ), stride)
