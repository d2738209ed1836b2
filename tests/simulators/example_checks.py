"""Checks the example under docs/examples/ that the variable SIMULATOR names, with that simulator installed."""

import importlib
import json
import math
import os
import sys
from pathlib import Path

import pytest
import torch

from mpstrain.config.request import Request
from mpstrain.cuda import routing
from mpstrain.env import Context
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import run

NAME = os.environ["SIMULATOR"]
FOLDER = REPOSITORY / "docs/examples" / NAME
TASK = f"{NAME}_task:SwingUp"
MPSTRAIN = Path(sys.executable).with_name("mpstrain")
EVERY = torch.ones(4, dtype=torch.bool)
TORQUES = torch.tensor([[-2.0], [0.0], [0.5], [2.0]])


@pytest.fixture(scope="module")
def pendulum():
    sys.path.append(str(FOLDER))
    route = routing.route(Request(TASK, "sac", NAME), "cpu")
    routing.bind(route)
    device = torch.device(route.collector_device)
    context = Context(num_envs=len(EVERY), seed=1, device=device, simulator=NAME, simulator_options=route.options)
    torch.manual_seed(1)
    environment = importlib.import_module(f"{NAME}_task").SwingUp(context)
    yield environment
    environment.close()


def test_each_rod_moves_as_gravity_and_its_own_torque_say(pendulum):
    cos, sin, speed = pendulum.reset(EVERY).actor.unbind(dim=1)
    angle = torch.atan2(sin, cos)
    for _ in range(10):
        found = pendulum.step(TORQUES).observation.actor
        # A rod of 1 kg and 1 m has an inertia of 1/3 about its end.
        for _ in range(4):
            speed = speed + 3 * (9.81 / 2 * angle.sin() + TORQUES[:, 0]) / 80
            angle = angle + speed / 80
    torch.testing.assert_close(found, torch.stack((angle.cos(), angle.sin(), speed), dim=1), atol=0.05, rtol=0)


def test_a_reset_restarts_the_masked_environments_and_no_other(pendulum):
    pendulum.reset(EVERY)
    for _ in range(5):
        before = pendulum.step(TORQUES).observation.actor.clone()
    mask = torch.tensor([True, False, False, True])
    after = pendulum.reset(mask).actor
    assert torch.equal(after[~mask], before[~mask])
    assert (after[mask, 0] != before[mask, 0]).all() and (after[mask, 2] == 0).all()
    assert torch.equal(pendulum.reset(~EVERY).actor, after)
    ends = [pendulum.step(0 * TORQUES).truncated for _ in range(195)]
    assert not ends[-2].any() and torch.equal(ends[-1], ~mask)


def test_the_example_learns_to_swing_up_and_is_played_again(tmp_path, capsys):
    recipe = "algo.max_iterations=1000", "algo.gamma=0.97", "training.device=cpu", f"training.log_dir={tmp_path}/run"
    trained = run(MPSTRAIN, "train", "--task", TASK, "--sim", NAME, *recipe, cwd=FOLDER)
    played = json.loads(run(MPSTRAIN, "play", tmp_path / "run", "--episodes=32", "--json").stdout)
    with capsys.disabled():
        print(f"\n{(trained.stdout + trained.stderr).splitlines()[-1]}\nplayed: {played}")
    # A rod that hangs still for a whole episode pays pi squared at each of its 200 steps.
    assert played["mean_return"] > -200 * math.pi**2 / 5
