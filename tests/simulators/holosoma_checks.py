"""Drives MuJoCo through holosoma-inference, with the arguments of the export's own script.

The variable RUN names a run of `g1_walk_flat`. Without it, one is trained. MODEL names another model of the G1.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from holosoma_inference import run_policy
from holosoma_inference.policies import base
from holosoma_inference.policies.locomotion import LocomotionPolicy

from mpstrain.results.deploy import subject, trials
from mpstrain.results.deploy.simulation import Conditions, Simulation
from tests.testbed.commands import run

FIGURES = "velocity_error", "yaw_rate_error", "slip", "target_change", "torque_share"


class Robot:
    """Stands in for Unitree's SDK and its wireless controller, so that nothing is sent to any network."""

    kp_level = 1.0

    def __init__(self, config, *_):
        self.config, self.state, self.sticks, self.button, self.targets = config, None, (0, 0, 0), None, None

    def update_config(self, config):
        self.config = config

    def get_low_state(self):
        return self.state

    def send_low_command(self, targets, *_, **__):
        self.targets = targets.copy()

    def get_joystick_msg(self):
        return SimpleNamespace(keys=bool(self.button), **dict(zip(("ly", "lx", "rx"), self.sticks, strict=True)))

    def get_joystick_key(self, _):
        return self.button


def _end_the_loop():
    raise KeyboardInterrupt


class RealClient:
    """Runs holosoma's own loop for one turn at each step. Its operator first presses Start, and then A."""

    def __init__(self, config, joints):
        self._policy = LocomotionPolicy(config)
        self._policy.rate.sleep, self._robot = _end_the_loop, self._policy.interface
        motors = self._robot.config
        self._to_theirs = [joints.index(name) for name in motors.dof_names]
        self._to_ours = np.argsort(self._to_theirs)
        self.kp, self.kv, self.start_pose = (
            np.array(values)[self._to_ours] for values in (motors.motor_kp, motors.motor_kd, motors.default_dof_angles)
        )
        self._buttons = ["start", "A"]

    def step(self, command, gyro, orientation, angles, speeds):
        robot, unknown = self._robot, np.zeros(3)
        parts = unknown, orientation, angles[self._to_theirs], unknown, gyro, speeds[self._to_theirs]
        robot.state, robot.sticks = np.concatenate(parts)[None], command * (1, -1, -1)
        for robot.button in self._buttons or [None]:
            self._policy.run()
        self._buttons = []
        return robot.targets[self._to_ours]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("holosoma")
    trained = os.environ.get("RUN") or root / "run"
    if "RUN" not in os.environ:
        # That Python has the G1's model.
        words = "train", "--task=g1_walk_flat", f"training.log_dir={trained}"
        run(os.environ["TRAINER_PYTHON"], "-m", "mpstrain", *words)
    run(sys.executable, "-m", "mpstrain", "export", trained, "--for=holosoma", "-o", root / "folder")
    return root / "folder"


@pytest.fixture
def ours(folder):
    with subject.opened(folder, Path(os.environ["MODEL"]) if "MODEL" in os.environ else None) as found:
        yield found


@pytest.fixture
def theirs(folder, ours, tmp_path, monkeypatch):
    (tmp_path / "python").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "python").chmod(0o755)
    words = "--task.use-joystick", "--task.interface=lo"
    echoed = run("sh", folder / "run.sh", *words, env={"PATH": f"{tmp_path}:{os.defpath}"})
    _, module, *arguments = echoed.stdout.splitlines()
    assert module == run_policy.__name__
    configs = []
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    monkeypatch.setattr(run_policy, "run_policy", configs.append)
    monkeypatch.setattr(base, "create_interface", Robot)
    base.logger.remove()
    run_policy.main()
    return ours._replace(new_client=lambda _: RealClient(configs[0], ours.facts["joint_names"]))


def test_our_controller_for_the_folder_moves_the_robot_as_the_real_one_does(ours, theirs):
    def poses(tried):
        simulation = Simulation(tried.new_client(None), tried.facts, tried.model, Conditions())
        for time in trials.samples(simulation, 1.5, 10):
            simulation.command = np.array([0.5, -0.2, 0.3]) * (0.3 < time < 1.2)
            yield simulation.data.qpos.copy()

    assert np.array([*poses(theirs)]) == pytest.approx(np.array([*poses(ours)]), abs=1e-3)


def test_the_policy_meets_the_bar(theirs):
    found = trials.try_commands(theirs, [], 10, Conditions())
    worst = {name: max(getattr(trial, name) or 0 for trial in found) for name in FIGURES}
    print(sum(not trial.misses for trial in found), "of", len(found), worst)
    assert [(trial.command, trial.misses) for trial in found if trial.misses] == []
