import ast
import itertools
import json
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.results import sim2sim, trials
from mpstrain.results.evaluate import LoadedPolicy
from mpstrain.results.scene import load_scene
from mpstrain.run import snapshot
from tests.programs import mpstrain, training
from tests.robots import placed

pytestmark = pytest.mark.xdist_group("sim2sim")

KEYS = {"env.history": 3, "env.action_scale": 0.5, "env.randomize.action_delay": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sim2sim")
    mpstrain(*training(folder, KEYS | {"training.export_onnx": "true"}, "go1_walk_flat", "sac"))
    return folder


def scene(run):
    return load_scene(json.loads((run / "policy.json").read_text())).compile()


def test_the_controller_imports_nothing_of_mpstrain():
    imports = [node for node in ast.parse(Path(sim2sim.__file__).read_text()).body if "Import" in type(node).__name__]
    assert imports
    assert not any("mpstrain" in ast.unparse(node) or "torch" in ast.unparse(node) for node in imports)


@pytest.mark.parametrize("command", [(0.5, -0.2, 0.3), (0, 0, 0)])
def test_from_what_a_robot_senses_the_controller_gives_the_targets_of_the_policy_in_its_task(run, command):
    task, stored = placed.build("go1_walk_flat", **KEYS), snapshot.find(run)
    act, ported = LoadedPolicy(stored.policy(), stored.header.spec), sim2sim.Controller(run / "policy.onnx")
    task._observations._noise = None
    placed.set_state(task, command=command, phase=[0, -1, -1, 0])
    observation = task._observations.observe(task._look(task.simulator.state()), torch.tensor([True]))
    # The twelfth step is the last before a phase lands on the point where it wraps.
    for _ in range(12):
        qpos, qvel = (field[0].double().numpy() for field in task.simulator.state()[:2])
        gravity = -placed.matrix_of(qpos[3:7])[2]
        targets, action = ported.step(np.array(command), qvel[3:6], gravity, qpos[7:], qvel[6:]), act(observation.actor)
        observation = task.step(action).observation
        assert targets == pytest.approx(task.simulator._batch.ctrl[0], abs=1e-4)


class Scripted:
    """Stands in for the policy: it raises every target by 2 rad at its second step."""

    def __init__(self, facts):
        self.facts, self.steps = facts, 0

    def step(self, *sensed):
        self.steps += 1
        return np.array(self.facts["standing_pose"]) + 2 * (self.steps > 1)


def test_the_motors_are_limited_pd_control_at_500_hz_and_get_their_targets_late(run):
    script, model = Scripted(json.loads((run / "policy.json").read_text())), scene(run)
    states = itertools.islice(sim2sim.simulate(script, model, np.zeros(3), 0.01), 20)
    torques = np.array([data.qfrc_applied[6:].copy() for data in states])
    assert (model.opt.timestep, model.nu, script.steps) == (0.002, 0, 2)
    assert np.abs(torques[:15]).max() < 3
    assert torques[15].tolist() == [23.7, 23.7, 35.55] * 4


def test_the_real_motion_is_measured_in_the_bases_frame_and_a_fall_is_timed(run, monkeypatch):
    def gliding(_, model, command, delay_s):
        """Stands in for the physics: the robot faces the world's y axis, and tips over at 2.5 s if told to turn."""
        data = mujoco.MjData(model)
        data.qpos[:7], data.qvel[:6] = (0, 0, 1, 0.5**0.5, 0, 0, 0.5**0.5), (-0.1, 0.7, 0, 0, 0, 0.25)
        mujoco.mj_kinematics(model, data)
        yield from [data] * 1249
        data.qpos[3:7] = (0, 1, 0, 0) if command[2] else data.qpos[3:7]
        yield from itertools.repeat(data)

    monkeypatch.setattr(sim2sim, "simulate", gliding)
    upright, fallen = trials.try_commands(run / "policy.onnx", [(0.4, 0.5, 0), (0, 0, 1)], 1, 0, None)
    assert upright.motion == pytest.approx([0.7, 0.1, 0.25])
    assert (upright.velocity_error, upright.yaw_rate_error, upright.stepping) == pytest.approx((0.5, 0.25, 1))
    assert (fallen.motion, fallen.fell_at_s, fallen.misses) == (None, 2.5, ["fall"])
    assert upright.misses[:2] == ["velocity_error", "yaw_rate_error"]


@pytest.mark.parametrize(("falls_from_s", "expected"), [(0.02, 0.01), (0.03, None)])
def test_each_command_is_tried_again_with_20_ms_of_delay(run, monkeypatch, falls_from_s, expected):
    def standing(_, model, command, delay_s):
        """Stands in for the physics: the robot is upside down if the delay is long enough."""
        data = mujoco.MjData(model)
        data.qpos[3:7] = (0, 1, 0, 0) if delay_s >= falls_from_s else (1, 0, 0, 0)
        mujoco.mj_kinematics(model, data)
        return itertools.repeat(data)

    monkeypatch.setattr(sim2sim, "simulate", standing)
    (trial,) = trials.try_commands(run / "policy.onnx", [(0, 0, 0)], 0.1, 0.01, None)
    assert (trial.fell_at_s, trial.fell_late_at_s) == (None, expected)
    assert ("fall_when_late" in trial.misses) == bool(expected)


def test_a_small_command_from_a_joystick_means_to_stand(run):
    def targets(*command):
        sensed = np.zeros(3), np.array([0, 0, -1.0]), np.zeros(12), np.zeros(12)
        return sim2sim.Controller(run / "policy.onnx").step(np.array(command), *sensed).tolist()

    assert targets(0.05, -0.05, 0.05) == targets(0, 0, 0) != targets(0.06, -0.06, 0.06)


def test_the_command_tries_the_trained_limits_and_needs_only_the_two_exported_files(run, tmp_path):
    for name in ("policy.onnx", "policy.json"):
        (tmp_path / name).write_bytes((run / name).read_bytes())
    _, *rows, verdict = mpstrain("sim2sim", tmp_path / "policy.onnx", "--seconds=0.1").stdout.splitlines()
    commands = [rows[at].split()[:3] for at in (0, 14, -1)]
    assert (len(rows), commands) == (29, [["0.00"] * 3, ["1.00", "0.40", "0.80"], ["0.50", "0.20", "0.40"]])
    assert verdict in ("0 of 29 commands meet the bar.", "1 of 29 commands meet the bar."), "it can at best stand"
    assert "as in 0.5,0,0" in mpstrain("sim2sim", tmp_path, "--command=1,0", code=2).stderr


CHANGES = {
    "is of another": lambda facts: facts.pop("gait_hz"),
    "older mpstrain.*mpstrain export": lambda facts: facts.pop("model"),
    "observes 'wind'": lambda facts: facts["observation"].append({"name": "wind", "scale": 1}),
    "needs one free joint, and the joints .*tail": lambda facts: facts["joint_names"].append("tail"),
}


@pytest.mark.parametrize("said", CHANGES)
def test_a_policy_that_the_controller_cannot_run_is_refused_with_the_reason(run, tmp_path, said):
    facts = json.loads((run / "policy.json").read_text())
    CHANGES[said](facts)
    (tmp_path / "policy.json").write_text(json.dumps(facts))
    (tmp_path / "policy.onnx").symlink_to(run / "policy.onnx")
    with pytest.raises(InputError, match=said):
        trials.try_commands(tmp_path / "policy.onnx", [], 1, 0, None)
