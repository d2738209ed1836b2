import ast
import itertools
import json
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.results.deploy import controller, subject, trials
from mpstrain.results.deploy.simulation import Conditions, Simulation
from mpstrain.results.evaluate import LoadedPolicy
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


@pytest.fixture(scope="module")
def go1(run):
    return subject.of_export(run / "policy.onnx")


def test_the_controller_imports_nothing_of_mpstrain():
    imports = [
        node for node in ast.parse(Path(controller.__file__).read_text()).body if "Import" in type(node).__name__
    ]
    assert imports
    assert not any("mpstrain" in ast.unparse(node) or "torch" in ast.unparse(node) for node in imports)


@pytest.mark.parametrize("command", [(0.5, -0.2, 0.3), (0, 0, 0)])
def test_from_what_a_robot_senses_the_controller_gives_the_targets_of_the_policy_in_its_task(run, command):
    task, stored = placed.build("go1_walk_flat", **KEYS), snapshot.find(run)
    act, ported = LoadedPolicy(stored.policy(), stored.header.spec), controller.Controller(run / "policy.onnx")
    task._observations._noise = None
    placed.set_state(task, command=command, phase=[0, -1, -1, 0])
    observation = task._observations.observe(task._look(task.simulator.state()), torch.tensor([True]))
    # The twelfth step is the last before a phase lands on the point where it wraps.
    for _ in range(12):
        qpos, qvel = (field[0].double().numpy() for field in task.simulator.state()[:2])
        targets, action = (
            ported.step(np.array(command), qvel[3:6], qpos[3:7], qpos[7:], qvel[6:]),
            act(observation.actor),
        )
        observation = task.step(action).observation
        assert targets == pytest.approx(task.simulator._batch.ctrl[0], abs=1e-4)


class Scripted:
    """Stands in for the policy: it raises every target by `jump` at its second step, and keeps what it senses."""

    def __init__(self, facts, jump=0.0):
        self.kp, self.kv, self.start_pose = (np.array(facts[name]) for name in ("kp", "kv", "standing_pose"))
        self.jump, self.sensed = jump, []

    def step(self, command, *sensed):
        self.sensed.append(sensed)
        return self.start_pose + self.jump * (len(self.sensed) > 1)


def scripted(go1, jump=0.0, **conditions):
    script = Scripted(go1.facts, jump)
    return script, Simulation(script, go1.facts, go1.model, Conditions(**conditions))


@pytest.mark.parametrize(
    ("conditions", "late_steps", "share"), [({}, 5, 1), ({"delay_ms": 16, "strength": 0.8}, 8, 0.8)]
)
def test_the_motors_are_limited_pd_control_at_500_hz_and_get_their_targets_late(go1, conditions, late_steps, share):
    script, simulation = scripted(go1, 2, **conditions)
    torques = np.array([simulation.data.qfrc_applied[6:].copy() for _ in itertools.islice(simulation.steps(), 20)])
    assert (go1.model.opt.timestep, go1.model.nu, len(script.sensed)) == (0.002, 0, 2)
    assert np.abs(torques[: 10 + late_steps]).max() < 4
    assert torques[10 + late_steps] == pytest.approx(share * np.array([23.7, 23.7, 35.55] * 4))


def test_the_limits_name_the_motor_that_works_hardest_and_the_joint_that_comes_nearest_its_end(go1):
    _, simulation = scripted(go1, 0.3 * np.eye(12)[5], delay_ms=0)
    list(itertools.islice(simulation.steps(), 11))
    limits = simulation.limits()
    # By then its weight asks for 2 N m of each knee.
    assert (limits.torque_joint, limits.torque_share) == (
        "FL_calf_joint",
        pytest.approx((0.3 * 35.8 + 2) / 35.55, abs=0.02),
    )
    assert (limits.margin_joint[2:], limits.joint_margin) == ("_hip_joint", pytest.approx(0.863 - 0.1, abs=0.01))


def test_a_payload_presses_on_the_floor_with_its_share_of_the_robots_weight(go1):
    def load(**conditions):
        _, simulation = scripted(go1, **conditions)
        return np.mean([simulation.data.qfrc_constraint[2] for _ in trials.samples(simulation, 3, 500)])

    assert load(payload=0.1) == pytest.approx(1.1 * 9.81 * go1.model.body_mass.sum(), rel=0.01)
    assert load() == pytest.approx(9.81 * go1.model.body_mass.sum(), rel=0.01)


@pytest.mark.parametrize("friction", [0.4, 1.5])
def test_each_contact_with_the_floor_has_the_friction_that_is_asked_for(go1, friction):
    _, simulation = scripted(go1, friction=friction)
    list(trials.samples(simulation, 0.5, 10))
    assert simulation.data.contact.friction[:, 0].tolist() == [friction] * 4


def test_a_push_comes_every_two_seconds_with_its_speed(go1):
    _, simulation = scripted(go1, push=0.5)
    simulation.model.opt.gravity, simulation.data.qpos[2] = 0, 1
    velocities = [simulation.data.qvel[:3].copy() for _ in trials.samples(simulation, 6, 500)]
    jumps = np.linalg.norm(np.diff(velocities, axis=0), axis=1)
    assert (jumps[jumps > 1e-6], np.diff(np.flatnonzero(jumps > 1e-6)).tolist()) == (
        pytest.approx([0.5] * 3),
        [1000] * 2,
    )


def test_each_sensor_has_noise_of_its_own_size_which_leaves_the_robot_alone(go1):
    (noisy, first), (clean, second) = scripted(go1, noise=0.5), scripted(go1)
    for simulation in (first, second):
        list(trials.samples(simulation, 2, 1))
    most = [np.abs(np.subtract(*pair)).max() for pair in zip(zip(*noisy.sensed), zip(*clean.sensed))]  # noqa: B905
    assert most == pytest.approx([0.1, 0.0125, 0.005, 0.75], rel=0.05)
    assert first.data.qpos.tolist() == second.data.qpos.tolist()


def test_a_simulation_that_blows_up_counts_as_a_fall(go1, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, simulation = scripted(go1)
    simulation.data.qfrc_applied[0] = 1e20
    next(simulation.steps())
    assert simulation.data.qpos[2] > 0.2
    assert simulation.has_fallen()


def moving(monkeypatch, move):
    """Stands in for the physics: `move` sets the state from the time, the command and the conditions."""

    def steps(simulation):
        for count in itertools.count(1):
            move(simulation.data, count / 500, simulation.command, simulation._conditions)
            mujoco.mj_kinematics(simulation.model, simulation.data)
            yield count / 500

    monkeypatch.setattr(Simulation, "steps", steps)


def test_the_real_motion_is_measured_in_the_bases_frame_and_a_fall_is_timed(go1, monkeypatch):
    def glide(data, time, command, _):
        """The robot faces the world's y axis, and tips over at 2.5 s if told to turn."""
        data.qpos[:7], data.qvel[:6] = (0, 0, 1, 0.5**0.5, 0, 0, 0.5**0.5), (-0.1, 0.7, 0, 0, 0, 0.25)
        if command[2] and time >= 2.5:
            data.qpos[3:7] = 0, 1, 0, 0

    moving(monkeypatch, glide)
    upright, fallen = trials.try_commands(go1, [(0.4, 0.5, 0), (0, 0, 1)], 1, Conditions())
    assert upright.motion == pytest.approx([0.7, 0.1, 0.25])
    assert (upright.velocity_error, upright.yaw_rate_error, upright.stepping) == pytest.approx((0.5, 0.25, 1))
    assert (fallen.motion, fallen.fell_at_s, fallen.misses) == (None, 2.5, ["fall"])
    assert upright.misses[:2] == ["velocity_error", "yaw_rate_error"]


@pytest.mark.parametrize(("falls_from_ms", "expected"), [(20, 0.01), (30, None)])
def test_each_command_is_tried_again_with_20_ms_of_delay(go1, monkeypatch, falls_from_ms, expected):
    def stand(data, time, command, conditions):
        data.qpos[3:7] = (0, 1, 0, 0) if conditions.delay_ms >= falls_from_ms else (1, 0, 0, 0)

    moving(monkeypatch, stand)
    (trial,) = trials.try_commands(go1, [(0, 0, 0)], 0.1, Conditions())
    assert (trial.fell_at_s, trial.fell_late_at_s) == (None, expected)
    assert ("fall_when_late" in trial.misses) == bool(expected)


def test_a_small_command_from_a_joystick_means_to_stand(run):
    def targets(*command):
        sensed = np.zeros(3), np.array([1.0, 0, 0, 0]), np.zeros(12), np.zeros(12)
        return controller.Controller(run / "policy.onnx").step(np.array(command), *sensed).tolist()

    assert targets(0.05, -0.05, 0.05) == targets(0, 0, 0) != targets(0.06, -0.06, 0.06)


def test_the_command_tries_the_trained_limits_and_needs_only_the_two_exported_files(run, tmp_path):
    for name in ("policy.onnx", "policy.json"):
        (tmp_path / name).write_bytes((run / name).read_bytes())
    _, *rows, verdict = mpstrain("sim2sim", tmp_path / "policy.onnx", "--seconds=0.1").stdout.splitlines()
    rows = rows[:29]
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
        subject.of_export(tmp_path / "policy.onnx")
