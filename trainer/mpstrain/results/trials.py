"""Tries commands on an exported policy with the controller of `sim2sim`, and measures how the robot really moves."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from mpstrain.contract.config.keys import invalid
from mpstrain.results import gait, sim2sim
from mpstrain.robots import model_files

# The robot has this long to get going before it is measured.
_SETTLE_S = 2.0
# It has fallen if it leans by more than this, or sinks below this share of its height at the start.
_MAX_TILT, _MIN_HEIGHT = math.radians(65), 0.35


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
    policy: Path, commands: Sequence[Sequence[float]], seconds: float, delay_s: float, model_file: Path | None
) -> list[Trial]:
    """With no `commands`, it tries zero, each limit of the trained ranges alone, each corner, and half of each."""
    facts = _facts(policy)
    try:
        model = sim2sim.build_scene(model_files.load(model_file or model_files.source_of(facts["model"])), facts)
    except ValueError as error:
        raise invalid(f"the robot's model does not compile: {error}. Give another with --model.") from None
    if (
        model.nq != 7 + len(facts["joint_names"])
        or [model.joint(n).name for n in range(1, model.njnt)] != facts["joint_names"]
    ):
        raise invalid(f"the model needs a free joint and then the joints of {policy.with_suffix('.json')}, in order.")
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
    facts, recorder = controller.facts, gait.GaitRecorder(model, controller.facts)
    for time, data in _samples(controller, model, command, seconds, delay_s):
        if _has_fallen(data, facts):
            return Trial(command.tolist(), ["fall"], fell_at_s=time)
        if time > _SETTLE_S:
            motions.append((*(data.qvel[:3] @ sim2sim.rotation_of_base(data))[:2], data.qvel[5]))
            recorder.add(data, controller.targets)
    late = _samples(sim2sim.Controller(policy), model, command, seconds, gait.LATE_S) if delay_s < gait.LATE_S else ()
    fell_late = next((time for time, data in late if _has_fallen(data, facts)), None)
    motion, figures = np.mean(motions, axis=0), recorder.gait()
    errors = {"velocity_error": math.dist(motion[:2], command[:2]), "yaw_rate_error": abs(motion[2] - command[2])}
    misses = [name for name, error in errors.items() if error > gait.MAX_ERROR]
    misses += gait.misses(figures, sim2sim.outside_dead_band(command, facts), facts)
    misses += ["fall_when_late"] if fell_late else []
    return Trial(command.tolist(), misses, None, fell_late, motion.tolist(), **errors, **figures._asdict())


def _samples(
    controller: sim2sim.Controller, model: mujoco.MjModel, command: sim2sim.Vector, seconds: float, delay_s: float
) -> Iterator[tuple[float, mujoco.MjData]]:
    stride, steps = sim2sim.PHYSICS_HZ // gait.SAMPLE_HZ, round((_SETTLE_S + seconds) * sim2sim.PHYSICS_HZ)
    states = itertools.islice(sim2sim.simulate(controller, model, command, delay_s), stride - 1, steps, stride)
    return ((count / gait.SAMPLE_HZ, data) for count, data in enumerate(states, 1))


def _has_fallen(data: mujoco.MjData, facts: dict[str, Any]) -> bool:
    leans = sim2sim.rotation_of_base(data)[2, 2] < math.cos(_MAX_TILT)
    return bool(leans or data.qpos[2] < _MIN_HEIGHT * facts["start_height"])
