import re

import mujoco
import numpy as np
import pytest
import torch
import warp

from mpstrain.api.errors import InputError
from mpstrain.env import Context
from mpstrain.results.evaluate import evaluate
from mpstrain.robots import G1_WALK, GO1_WALK, Observed, rotations
from mpstrain.robots.simulator import open_simulator
from mpstrain.tasks.checks import ResultChecks
from mpstrain.tasks.loader import build_environment
from tests.programs import is_clean, mpstrain, summary, training
from tests.robots.placed import UNVARIED

TASKS = ("g1_walk_flat", "g1_motion_tracking", "go1_walk_flat")
WORLDS = 4
EVERY = torch.ones(WORLDS, dtype=torch.bool)
VARIED = {
    "friction": [0.3, 1.2],
    "mass": [0.8, 1.2],
    "center_of_mass": 0.05,
    "gains": [0.8, 1.2],
    "strength": [0.7, 1],
    "twist_friction": 4,
    "push_speed": 1,
    "start_pose": 0.05,
    "action_delay": 2,
}
# One worker takes all that needs Warp's kernels, so that they are compiled once.
on_warp = pytest.mark.xdist_group("warp")


def build(task, simulator="mujoco", threads=1, worlds=WORLDS, keys=None, **randomize):
    options = UNVARIED | (keys or {}) | {f"env.randomize.{name}": value for name, value in randomize.items()}
    context = Context(num_envs=worlds, seed=3, device=torch.device("cpu"), simulator=simulator, threads=threads)
    made = build_environment(task, options, context)
    ResultChecks(task, made.spec, worlds).observation(made.reset(torch.ones(worlds, dtype=torch.bool)))
    return made


def actions(steps, worlds=WORLDS):
    return torch.rand(steps, worlds, 29, generator=torch.Generator().manual_seed(0)) * 0.4 - 0.2


def play(environment, moves):
    results = []
    for action in moves:
        step = environment.step(action[:, : environment.spec.action_dim])
        results.append(torch.cat((step.observation.actor, step.observation.critic, step.reward[:, None]), dim=1))
        environment.reset(step.terminated | step.truncated)
    return torch.stack(results)


@on_warp
@pytest.mark.parametrize(
    ("task", "varied"),
    [
        *((task, varied) for task in TASKS[:2] for varied in ({}, VARIED)),
        ("go1_walk_flat", VARIED),
    ],
)
def test_from_one_state_and_action_both_simulators_agree(task, varied):
    warp.set_device("cpu")
    host, device = (build(task, simulator, **varied) for simulator in ("mujoco", "mjwarp"))
    for action in actions(8):
        assert (play(host, [action]) - play(device, [action])).abs().max() < 5e-3
        qpos, qvel = host.simulator.state().qpos, host.simulator.state().qvel
        for environment in (host, device):
            environment.simulator.place(EVERY, qpos, qvel)


@pytest.mark.parametrize("simulator", ["mujoco", pytest.param("mjwarp", marks=on_warp)])
def test_contacts_are_seen_in_a_task_that_observes_no_bodys_pose(simulator):
    warp.set_device("cpu")
    task = GO1_WALK.with_terms(Observed("touching", lambda world: world.foot_contacts)).with_keys({"env.history": 1})
    made = task(Context(num_envs=WORLDS, seed=3, device=torch.device("cpu"), simulator=simulator))
    at_start = made.reset(EVERY).actor
    *_, settled = (made.step(torch.zeros(WORLDS, 12)).observation.actor for _ in range(10))
    assert at_start.shape == settled.shape == (WORLDS, 47 + 4)
    assert (at_start[:, -4:] == 0).all()
    assert (settled[:, -4:] == 1).all()


@pytest.mark.parametrize(
    ("task", "algorithm", "simulator"),
    [
        ("g1_motion_tracking", "flashsac", "mujoco"),
        pytest.param("g1_walk_flat", "warpsac", "mjwarp", marks=on_warp),
        pytest.param("g1_motion_tracking", "fastsac", "mjwarp", marks=on_warp),
    ],
)
def test_it_trains_a_few_iterations(tmp_path, task, algorithm, simulator):
    settings = {"algo.max_iterations": 6, "algo.use_symmetry": task == "g1_walk_flat", "training.device": "cpu"}
    mpstrain(*training(tmp_path, settings, task, algorithm), f"--sim={simulator}")
    assert is_clean(tmp_path)
    assert summary(tmp_path)["contact_overflows"] == (0 if simulator == "mjwarp" else None)


@on_warp
def test_contacts_that_find_no_room_end_the_run_before_any_checkpoint_holds_them(tmp_path):
    settings = {"algo.max_iterations": 6, "algo.save_interval": 1, "env.max_contacts": 1, "training.device": "cpu"}
    said = mpstrain(*training(tmp_path, settings, "g1_walk_flat"), "--sim=mjwarp", code=2).stderr
    assert re.search("ContactsLost: .* Double env.max_contacts", said)
    assert not list(tmp_path.glob("checkpoints/*"))


@on_warp
def test_a_task_that_has_lost_contacts_is_neither_saved_nor_evaluated():
    context = Context(num_envs=2, seed=0, device=torch.device("cpu"), simulator="mjwarp")
    warp.set_device("cpu")
    made = G1_WALK(context, max_contacts=1)
    with pytest.raises(InputError, match="no room for the contacts"):
        evaluate(made, lambda _: torch.zeros(2, 29), torch.ones(2, dtype=torch.bool), 2, max_steps=3)
    with pytest.raises(InputError, match="no room for the contacts"):
        made.state_dict()


def test_unilabs_command_runs_as_written_and_wraps_the_ring(tmp_path):
    command = (
        "train --algo sac --task g1_walk_flat --sim mujoco --render-mode none training.device=cpu "
        "training.replay_pipeline=gpu_resident training.no_play=true training.export_onnx=false training.log_dir=run "
        "algo.num_envs=32 algo.batch_size=32 algo.replay_buffer_n=16 algo.learning_starts=1 algo.updates_per_step=2 "
        "algo.max_iterations=25 algo.save_interval=0 algo.use_symmetry=false algo.algo_params.use_compile=false"
    )
    mpstrain(*command.split(), cwd=tmp_path)
    (replay,) = tmp_path.glob("run/checkpoints/*/replay.bin")
    assert is_clean(tmp_path / "run")
    assert (summary(tmp_path / "run")["total_env_steps"], replay.stat().st_size) == (25 * 32, 16 * 32 * 654 * 4)


@pytest.mark.parametrize("task", TASKS)
def test_a_restored_task_goes_on_bit_for_bit_on_any_number_of_threads(task):
    keys = {"env.history": 3, "env.episode_seconds": 2}
    if "walk" in task:
        keys |= {"env.terrain": "rough", "env.commands.seconds": [0.2, 0.6]}
    first, second = (build(task, threads=threads, keys=keys, **VARIED) for threads in (1, 2))
    moves = actions(130)
    play(first, moves[:40])
    second.load_state_dict({name: tensor.clone() for name, tensor in first.state_dict().items()})
    assert torch.equal(play(first, moves[40:]), play(second, moves[40:]))
    assert first.state["age"].max() < 130, "no episode ended, so resets were not covered"


@pytest.mark.parametrize("name", VARIED)
@pytest.mark.parametrize("task", TASKS)
def test_each_randomisation_changes_the_worlds(task, name):
    plain, varied = build(task, worlds=32), build(task, worlds=32, **{name: VARIED[name]})
    for environment in (plain, varied):
        play(environment, actions(20, 32))
    assert (plain.simulator.state().qpos - varied.simulator.state().qpos).abs().max() > 1e-3


@pytest.mark.parametrize("task", ["g1_walk_flat", "go1_walk_flat"])
def test_the_mirror_of_a_walk_is_the_walk_of_the_mirror(task):
    left, right = build(task), build(task)
    joints = left.spec.action_dim

    def mirrored(mirror, vector):
        return vector[:, list(mirror.index)] * torch.tensor(mirror.sign)

    symmetry, qpos = left.spec.symmetry, left.simulator.state().qpos + torch.eye(1, 7 + joints).roll(2)
    root = qpos[:, :7] * torch.tensor([1, -1, 1, 1, -1, 1, -1])
    left.simulator.place(EVERY, qpos, torch.zeros(WORLDS, 6 + joints))
    right.simulator.place(
        EVERY, torch.cat((root, mirrored(symmetry.action, qpos[:, 7:])), 1), torch.zeros(WORLDS, 6 + joints)
    )
    # Twins stand side by side in both robots' lists of feet.
    phase = left.state["phase"].view(WORLDS, -1, 2).flip(2).flatten(1)
    right.set_state(command=left.state["command"] * torch.tensor([1, -1, -1]), phase=phase)
    for action in actions(3)[..., :joints]:
        one, other = left.step(action), right.step(mirrored(symmetry.action, action))
    assert torch.allclose(mirrored(symmetry.critic_obs, one.observation.critic), other.observation.critic, atol=5e-3)
    assert torch.allclose(one.reward, other.reward, atol=1e-3)


def test_a_robot_placed_on_the_clip_is_exactly_on_it():
    tracking = build("g1_motion_tracking")
    world, bodies = tracking._look(tracking.simulator.state()), tracking._command.bodies
    found = world.body_position(*bodies), world.body_quat(*bodies), *world.body_velocities(*bodies)
    wanted = tracking._command.wanted_bodies()
    assert all(torch.allclose(a, b, atol=1e-4) for a, b in zip(found, wanted, strict=True))


def test_only_feet_and_hands_may_touch_the_floor():
    tracking, still = build("g1_motion_tracking"), torch.zeros(WORLDS, 29)
    costs = [tracking.step(still).metrics["reward/contacts"].mean().item() for _ in range(150)]
    assert costs[:10] == [0] * 10
    assert min(costs) < 0


def test_a_world_that_blows_up_shows_it_and_spares_the_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    walk = build("g1_walk_flat")
    walk.simulator._batch.qvel[1] = np.nan
    finite = walk.step(actions(1)[0]).observation.critic.isfinite().all(dim=1)
    assert finite.tolist() == [True, False, True, True]
    walk.reset(~finite)
    assert play(walk, actions(2)).isfinite().all()


def test_rotations_agree_with_mujocos():
    a, b = torch.nn.functional.normalize(torch.randn(2, 4, dtype=torch.float64), dim=1)
    matrix, product, vector = np.zeros(9), np.zeros(4), torch.tensor([1.0, 2, 3], dtype=torch.float64)
    mujoco.mju_quat2Mat(matrix, a.numpy())
    mujoco.mju_mulQuat(product, a.numpy(), b.numpy())
    matrix = matrix.reshape(3, 3)
    assert np.allclose(rotations.multiply(a, b), product)
    assert np.allclose(rotations.rotate(a, vector), matrix @ vector.numpy())
    assert np.allclose(rotations.gravity(a), -matrix[2])
    assert np.allclose(rotations.two_axes(a), matrix.T[:2].ravel())


def test_uneven_ground_gets_twice_the_room_for_contacts(monkeypatch):
    scenes, real = [], open_simulator
    monkeypatch.setattr(
        "mpstrain.robots.environment.open_simulator",
        lambda scene, context: scenes.append(scene) or real(scene, context),
    )
    for terrain in ("flat", "rough"):
        build("g1_walk_flat", keys={"env.terrain": terrain})
    assert [(scene.max_contacts, scene.max_constraints) for scene in scenes] == [(128, 256), (256, 512)]
