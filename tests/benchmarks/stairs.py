"""Whether a policy climbs a flight of stairs in plain MuJoCo: `python -m tests.benchmarks.stairs RUN [MODEL]`."""

import json
import math
import sys
from pathlib import Path

import mujoco
import numpy as np

from mpstrain.results.deploy.controller import Controller, matrix
from mpstrain.results.deploy.scene import load_scene
from mpstrain.results.deploy.simulation import Conditions, Simulation
from mpstrain.results.deploy.trials import samples

STEPS, HEIGHT, SPEED, SECONDS, TRIES = 10, 0.1, 0.5, 20, 50


def climbs(run, model_file, random):
    """An operator holds the heading with the joystick. The flight's place, angle, treads and friction are drawn."""
    controller = Controller(run / "policy.onnx")
    first, depth, angle, friction = random.uniform((0.7, 0.26, -0.3, 0.6), (1.2, 0.34, 0.3, 1.2))
    spec, along = load_scene(controller.facts, model_file, run), np.array([math.cos(angle), math.sin(angle), 0])
    for step in range(STEPS):
        spec.worldbody.add_geom(
            type=mujoco.mjtGeom.mjGEOM_BOX,
            size=(5, 1.5, HEIGHT / 2),
            pos=(first + step * depth + 5) * along + (0, 0, (step + 0.5) * HEIGHT),
            quat=(math.cos(angle / 2), 0, 0, math.sin(angle / 2)),
            priority=1,
        )
    simulation = Simulation(controller, controller.facts, spec.compile(), Conditions(friction=friction))
    data, simulation.command[0] = simulation.data, SPEED
    for _ in samples(simulation, SECONDS, 50):
        ahead = matrix(data.qpos[3:7])[:, 0]
        simulation.command[2] = np.clip(angle - math.atan2(ahead[1], ahead[0]), -0.5, 0.5)
        if simulation.has_fallen():
            return False
        if data.qpos[:3] @ along > first + STEPS * depth + 0.3:
            return bool(data.qpos[2] > STEPS * HEIGHT + 0.15)
    return False


def share_climbed(run, model_file=None):
    random = np.random.default_rng(0)
    return sum(climbs(run, model_file, random) for _ in range(TRIES)) / TRIES


if __name__ == "__main__":
    print(json.dumps({"share_climbed": share_climbed(*map(Path, sys.argv[1:]))}))
