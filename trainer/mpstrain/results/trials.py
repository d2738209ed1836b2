"""Tries commands on an exported policy with the controller of `sim2sim`, and measures how the robot really moves."""

import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from mpstrain.contract.config.keys import invalid
from mpstrain.results import sim2sim
from mpstrain.robots import model_files

# The robot has this long to get going before it is measured.
_SETTLE_S = 2.0
# It has fallen if it leans by more than this, or sinks below this share of its height at the start.
_MAX_TILT, _MIN_HEIGHT = math.radians(65), 0.35


class Trial(NamedTuple):
    command: list[float]
    # This is the mean of the speed forward, the speed to the left and the rate of turn, in the base's frame.
    motion: list[float] | None
    velocity_error: float | None
    yaw_rate_error: float | None
    # This is the share of the time for which some foot is off the floor.
    stepping: float | None
    fell_at_s: float | None


def try_commands(
    policy: Path, commands: Sequence[Sequence[float]], seconds: float, delay_s: float, model_file: Path | None
) -> list[Trial]:
    """With no `commands`, it tries zero, each limit of the trained ranges alone, and each corner of them."""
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
            _try(sim2sim.Controller(policy), model, np.array(command, float), seconds, delay_s)
            for command in commands or _limits(facts["command_ranges"])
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


def _limits(ranges: Sequence[Sequence[float]]) -> list[tuple[float, ...]]:
    alone = [tuple(limit if at == part else 0.0 for at in range(3)) for part in range(3) for limit in ranges[part]]
    return list(dict.fromkeys([(0.0, 0.0, 0.0), *alone, *itertools.product(*ranges)]))


def _try(
    controller: sim2sim.Controller, model: mujoco.MjModel, command: sim2sim.Vector, seconds: float, delay_s: float
) -> Trial:
    facts, motions, lifted = controller.facts, [], []
    feet = {model.body_weldid[model.body(name).id] for name in facts["foot_bodies"]}
    steps = sim2sim.simulate(controller, model, command, delay_s)
    for count, data in enumerate(itertools.islice(steps, round((_SETTLE_S + seconds) * sim2sim.PHYSICS_HZ)), 1):
        rotation, time = sim2sim.rotation_of_base(data), count / sim2sim.PHYSICS_HZ
        if rotation[2, 2] < math.cos(_MAX_TILT) or data.qpos[2] < _MIN_HEIGHT * facts["start_height"]:
            return Trial(command.tolist(), None, None, None, None, time)
        if time > _SETTLE_S:
            motions.append((*(data.qvel[:3] @ rotation)[:2], data.qvel[5]))
            bodies = model.body_weldid[model.geom_bodyid[data.contact.geom]]
            lifted.append(not feet <= set(bodies[(bodies == 0).any(axis=1)].flat))
    motion = np.mean(motions, axis=0)
    miss = motion - command
    return Trial(command.tolist(), motion.tolist(), math.hypot(*miss[:2]), abs(miss[2]), float(np.mean(lifted)), None)
