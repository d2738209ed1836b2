"""Counts a policy's falls under each of the conditions that a real robot may meet, one condition at a time."""

import itertools
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mpstrain.host import resources
from mpstrain.results.deploy import trials
from mpstrain.results.deploy.simulation import Conditions, Limits, Simulation
from mpstrain.results.deploy.subject import Subject
from mpstrain.run.robustness import Row

# For each field of `Conditions`, the gate allows no fall at the first values. The others show how much is to spare.
_LEVELS: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "delay_ms": ((10, 20), (30, 40)),
    "friction": ((0.4, 1.5), (0.2,)),
    "payload": ((0.1,), (0.2,)),
    "strength": ((0.8,), (0.6,)),
    "noise": ((), (0.5, 1)),
    "push": ((0.5,), (1,)),
}
# A level beyond the gate gets one try for this many at the gate.
_FEWER_TRIES = 5
_SECONDS, _SAMPLE_HZ, _POSE_NOISE = 10, 50, 0.02
# Each loads torch, which takes a third of a gigabyte.
_MOST_PROCESSES = 16


class _Result(NamedTuple):
    # Both are None after a fall.
    errors: dict[str, float] | None
    limits: Limits | None


def rows(subject: Subject, usual: Conditions, tries: int) -> Iterator[Row]:
    """Each level meets the same tries, and the result does not depend on the number of cores."""
    processes = min(resources.cpu_count(), _MOST_PROCESSES, tries)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        for name, (at_the_gate, beyond) in _LEVELS.items():
            for level in (*at_the_gate, *beyond):
                count = tries if level in at_the_gate else -(-tries // _FEWER_TRIES)
                one_try = partial(_try, subject, replace(usual, **{name: level}))
                results = list(pool.map(one_try, range(count), chunksize=-(-count // processes)))
                yield _summary(name, level, level in at_the_gate, results)


def _try(subject: Subject, conditions: Conditions, seed: int) -> _Result:
    random = np.random.default_rng([seed, 1])
    if not subject.clips:
        return _walk(subject, conditions, seed, random)
    frames = _SECONDS * subject.facts["control_hz"] + 1
    clip = subject.clips[int(random.integers(len(subject.clips)))]
    # A short clip is played from anywhere in its first half, so that no two tries are the same.
    first = int(random.integers(max(len(clip.angles) - frames, len(clip.angles) // 2)))
    simulation, fell, errors = trials.follow(subject, clip.part(first, frames), conditions, seed)
    return _Result(None, None) if fell else _Result(errors, simulation.limits())


def _walk(subject: Subject, conditions: Conditions, seed: int, random: np.random.Generator) -> _Result:
    """The command jumps once, as it may from a joystick."""
    client, usual = subject.new_client(None), trials.usual_commands(subject.facts["command_ranges"])
    simulation = Simulation(client, subject.facts, subject.model, conditions, seed)
    simulation.stand(client.start_pose + random.uniform(-_POSE_NOISE, _POSE_NOISE, len(client.start_pose)))
    times, errors = trials.samples(simulation, _SECONDS, _SAMPLE_HZ), []
    for command in np.array([usual[seed % len(usual)], usual[random.integers(len(usual))]]):
        simulation.command, motions = command, []
        for _ in itertools.islice(times, _SECONDS * _SAMPLE_HZ // 2):
            if simulation.has_fallen():
                return _Result(None, None)
            motions.append(simulation.motion())
        errors.append(trials.steering_errors(np.mean(motions[round(trials.SETTLE_S * _SAMPLE_HZ) :], axis=0), command))
    return _Result(_means(errors), simulation.limits())


def _summary(condition: str, level: float, is_gate: bool, results: Sequence[_Result]) -> Row:
    limits = [result.limits for result in results if result.limits]
    hardest = max(limits, key=lambda found: found.torque_share, default=None)
    nearest = min(limits, key=lambda found: found.joint_margin or 0, default=None)
    return Row(
        condition=condition,
        level=level,
        is_gate=is_gate,
        tries=len(results),
        falls=len(results) - len(limits),
        errors=_means([result.errors for result in results if result.errors]),
        torque_share=hardest and hardest.torque_share,
        torque_joint=hardest and hardest.torque_joint,
        joint_margin=nearest and nearest.joint_margin,
        margin_joint=nearest and nearest.margin_joint,
    )


def _means(errors: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: float(np.mean([own[name] for own in errors])) for name in errors[0]} if errors else {}
