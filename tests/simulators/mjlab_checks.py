"""Checks `--task mjlab:ID` beside the real mjlab, on the MuJoCo that mjlab pins."""

import json
import os
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mpstrain.api.errors import InputError
from mpstrain.config.keys import parse_assignments
from mpstrain.env import Context
from mpstrain.results import video
from mpstrain.tasks.loader import build_environment
from tests.testbed.commands import run

GO1 = "mjlab:Mjlab-Velocity-Flat-Unitree-Go1"
CARTPOLE = "mjlab:Mjlab-Cartpole-Balance"
TRACKING = "mjlab:Mjlab-Tracking-Flat-Unitree-G1"
MPSTRAIN = Path(sys.executable).with_name("mpstrain")
EVERY = torch.ones(3, dtype=torch.bool)
FIRST = torch.tensor([True, False, False])


def make(task, *words):
    context = Context(num_envs=len(EVERY), seed=1, device=torch.device("cpu"), simulator="mjwarp")
    return build_environment(task, parse_assignments(words), context)


def push(environment, steps=1):
    for _ in range(steps):
        step = environment.step(torch.ones(len(EVERY), environment.spec.action_dim))
    return step


@pytest.fixture(scope="module")
def go1():
    return make(GO1, "env.episode_length_s=0.1", "env.observations.actor.enable_corruption=false")


@pytest.fixture(scope="module")
def go1_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("go1") / "run"
    small = "algo.num_envs=4", "algo.batch_size=32", "algo.max_iterations=30", "env.episode_length_s=0.2"
    run(MPSTRAIN, "train", "--task", GO1, *small, "training.device=cpu", f"training.log_dir={directory}")
    return directory


def columns(spec, name):
    names = [term["name"] for term in spec.deployment["observation"] for _ in range(term["size"])]
    return [index for index, found in enumerate(names) if found == name]


def test_an_episode_ends_with_its_last_observation_and_only_a_reset_clears_it(go1):
    go1.reset(EVERY)
    last = push(go1, steps=5)
    assert last.truncated.all() and not last.terminated.any()
    previous_action = columns(go1.spec, "actions")
    assert len(previous_action) == 12 and (last.observation.actor[:, previous_action] == 1).all()
    assert (go1.reset(EVERY).actor[:, previous_action] == 0).all()


def test_a_reset_restarts_the_masked_environments_and_no_other(go1):
    go1.reset(EVERY)
    before = push(go1, steps=2).observation
    assert torch.equal(go1.reset(~EVERY).actor, before.actor)
    after = go1.reset(FIRST)
    joints = columns(go1.spec, "joint_pos")
    assert (after.actor[:, joints] == before.actor[:, joints]).all(dim=1).tolist() == [False, True, True]
    assert torch.equal(push(go1, steps=3).truncated, ~FIRST)


def test_an_environment_restarts_even_from_nan(go1):
    go1.reset(EVERY)
    go1.inner.sim.data.qvel[0] = torch.nan
    assert torch.equal(push(go1).observation.actor.isnan().any(dim=1), FIRST)
    go1.reset(FIRST)
    observation = push(go1).observation
    assert observation.actor.isfinite().all() and observation.critic.isfinite().all()


def test_the_critic_gets_mjlabs_privileged_group(go1):
    observation = go1.reset(EVERY)
    assert (go1.spec.obs_dim, go1.spec.critic_obs_dim) == (48, 72)
    assert torch.equal(observation.critic, go1.inner.observation_manager.compute()["critic"])


def test_an_episodes_summary_is_logged_once_and_only_if_it_was_played():
    cartpole = make(CARTPOLE)
    cartpole.reset(EVERY)
    summaries = [push(cartpole).metrics]
    cartpole.reset(FIRST)
    summaries += [push(cartpole).metrics, push(cartpole).metrics]
    assert [any(name.startswith("Episode_Reward/") for name in found) for found in summaries] == [False, True, False]


def test_the_described_action_gives_the_targets_and_the_torques_that_mjlab_applies(go1):
    (described,) = go1.spec.deployment["action"]
    scale, offset, kp, kv = (torch.tensor(described[name]) for name in ("scale", "offset", "kp", "kv"))
    go1.reset(EVERY)
    go1.step(torch.full((len(EVERY), 12), 0.2))
    robot = go1.inner.scene["robot"]
    assert described["targets"] == list(robot.joint_names)
    error = offset + 0.2 * scale - robot.data.joint_pos - robot.data.encoder_bias
    torch.testing.assert_close(kp * error - kv * robot.data.joint_vel, robot.data.qfrc_actuator, atol=1e-3, rtol=0)


def test_the_time_limit_of_a_finite_horizon_leaves_no_value():
    cartpole = make(CARTPOLE, "env.is_finite_horizon=true", "env.episode_length_s=0.01")
    cartpole.reset(EVERY)
    assert push(cartpole).terminated.all()


def test_a_users_own_task_brings_its_bounds_and_its_groups():
    own, plain = make("mjlab:tests.simulators.own_mjlab_task:Own-Cartpole").spec, make(CARTPOLE).spec
    assert (own.action_low, own.action_high, plain.action_high) == ([-0.5], [0.5], [3.0])
    assert (own.obs_dim, own.critic_obs_dim) == (plain.obs_dim + plain.critic_obs_dim, None)
    assert make("mjlab:Own-Cartpole", "env.action_limit=2").spec.action_high == [2.0]


def test_an_installed_package_registers_its_tasks_through_its_entry_point(tmp_path):
    info = tmp_path / "own-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: own\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[mjlab.tasks]\nown = tests.simulators.own_mjlab_task\n")
    script = "from tests.simulators.mjlab_checks import make; make('mjlab:Own-Cartpole')"
    run(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": str(tmp_path)})


def test_a_tracking_task_follows_the_motion_file_that_a_key_names(tmp_path):
    frames, joints, bodies = 20, 29, 30
    still = np.zeros((frames, bodies, 3))
    np.savez(
        tmp_path / "motion.npz",
        joint_pos=np.full((frames, joints), 0.125),
        joint_vel=np.zeros((frames, joints)),
        body_pos_w=np.tile([0, 0, 0.8], (frames, bodies, 1)),
        body_quat_w=np.tile([1, 0, 0, 0], (frames, bodies, 1)),
        body_lin_vel_w=still,
        body_ang_vel_w=still,
    )
    tracking = make(TRACKING, f"env.commands.motion.motion_file={tmp_path}/motion.npz")
    tracking.reset(EVERY)
    assert (push(tracking).observation.actor[:, columns(tracking.spec, "command")[:joints]] == 0.125).all()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["mjlab:Mjlab-Velocity-Flat-Unitree-Go2"], "Did you mean Mjlab-Velocity-Flat-Unitree-Go1"),
        (["mjlab:Walker"], "It has Mjlab-Cartpole-Balance, "),
        (["mjlab:absent_package:Walker"], "needs the module absent_package"),
        ([GO1, "env.rewards.uprigt.weight=0"], "Did you mean env.rewards.upright"),
        ([GO1, "env.action_limt=1"], "Did you mean env.action_limit"),
        ([CARTPOLE, "env.sim.mujoco.integrator=guess"], "cannot be built with these keys: env.sim.mujoco.integrator"),
        ([CARTPOLE, "env.observations.actor.concatenate_terms=false"], "the networks take a vector"),
        ([CARTPOLE, "env.observations.actor=null"], "no group of observations called actor"),
        ([TRACKING], "none is given. Set env.commands.motion.motion_file"),
        ([TRACKING, "env.commands.motion.motion_file=absent.npz"], "there is no file absent.npz"),
    ],
)
def test_a_mistake_is_refused_with_advice(words, said):
    with pytest.raises(InputError, match=said):
        make(*words)


def test_a_machine_without_egl_trains_and_is_told_why_it_cannot_draw():
    script = f"""
import sys
sys.modules["OpenGL.EGL"] = None
from tests.simulators.mjlab_checks import make
make({CARTPOLE!r})
print("It was built.")
make({CARTPOLE!r}, "env.render_mode=rgb_array")
"""
    headless = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and name != "MUJOCO_GL"}
    done = run(sys.executable, "-c", script, env=headless, check=False)
    assert "It was built." in done.stdout and "apt-get install libosmesa6" in done.stderr


def test_the_go1_trains_logs_mjlabs_metrics_and_exports(go1_run):
    logged = EventAccumulator(str(go1_run)).Reload().Tags()["scalars"]
    assert {"episode/return", "Episode_Reward/track_linear_velocity", "Episode_Termination/time_out"} <= set(logged)
    described = json.loads((go1_run / "policy.json").read_text())
    assert described["control_hz"] == 50 and described["action"][0]["size"] == 12
    assert sum(term["size"] for term in described["observation"]) == described["observation_size"]


def test_the_go1_resumes(go1_run):
    run(MPSTRAIN, "train", "--resume", go1_run, "algo.max_iterations=35")
    assert json.loads((go1_run / "policy.json").read_text())["iteration"] == 35


def test_the_go1_is_filmed(go1_run, monkeypatch):
    # Importing mjlab in this process has set the variable, which a user's shell does not have.
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    if not video.choose_gl():
        pytest.skip("MuJoCo needs EGL or OSMesa to draw")
    run(MPSTRAIN, "play", go1_run, "--video")
    _, first, *_, last = imageio_ffmpeg.read_frames(str(go1_run / "play.mp4"))
    assert first != last


def test_a_built_in_robot_says_that_it_needs_a_newer_mujoco(tmp_path):
    refused = run(MPSTRAIN, "train", "--task", "g1_walk_flat", "algo.max_iterations=20", cwd=tmp_path, check=False)
    assert refused.returncode == 2
    assert "InvalidTask" in refused.stderr and "MuJoCo 4.2" in refused.stderr
