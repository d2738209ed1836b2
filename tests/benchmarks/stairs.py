"""Whether a policy climbs a flight of stairs in plain MuJoCo: `python -m tests.benchmarks.stairs RUN [MODEL]`."""

import itertools
import json
import math
import sys
from pathlib import Path

import mujoco
import numpy as np

from mpstrain.results import sim2sim, trials
from mpstrain.results.scene import load_scene

STEPS, HEIGHT, SPEED, SECONDS, TRIES = 10, 0.1, 0.5, 20, 50


def climbs(run, model_file, random):
    """An operator holds the heading with the joystick. The flight's place, angle, treads and friction are drawn."""
    controller = sim2sim.Controller(run / "policy.onnx")
    first, depth, angle, friction = random.uniform((0.7, 0.26, -0.3, 0.6), (1.2, 0.34, 0.3, 1.2))
    spec, along = load_scene(controller.facts, model_file, run), np.array([math.cos(angle), math.sin(angle), 0])
    for step in range(STEPS):
        spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_BOX,
            size=(5, 1.5, HEIGHT / 2),
            pos=(first + step * depth + 5) * along + (0, 0, (step + 0.5) * HEIGHT),
            quat=(math.cos(angle / 2), 0, 0, math.sin(angle / 2)),
            friction=(friction, 0.005, 0.0001),
            priority=1,
        )
    command = np.array([SPEED, 0, 0])
    states = sim2sim.simulate(controller, spec.compile(), command, 0.01)
    for data in itertools.islice(states, 0, SECONDS * sim2sim.PHYSICS_HZ, 10):
        ahead = sim2sim.rotation_of_base(data)[:, 0]
        command[2] = np.clip(angle - math.atan2(ahead[1], ahead[0]), -0.5, 0.5)
        if trials.has_fallen(data, controller.facts):
            return False
        if data.qpos[:3] @ along > first + STEPS * depth + 0.3:
            return bool(data.qpos[2] > STEPS * HEIGHT + 0.15)
    return False


def share_climbed(run, model_file=None):
    random = np.random.default_rng(0)
    return sum(climbs(run, model_file, random) for _ in range(TRIES)) / TRIES


if __name__ == "__main__":
    print(json.dumps({"share_climbed": share_climbed(*map(Path, sys.argv[1:]))}))
