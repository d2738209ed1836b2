import mujoco
import numpy as np
import pytest
import torch

from mpstrain.robots import G1_WALK, GO2_WALK, terrain
from tests.programs import mpstrain
from tests.robots import made_up, placed
from tests.robots.made_up import after, build
from tests.robots.test_own_robots import settings


def true_heights(made, points):
    """Looks straight down in MuJoCo, with the robot out of the way."""
    model = made.robot_model.model
    data, down = placed.plain_data(model, [0, -99, *model.qpos0[2:]]), np.array([0, 0, -1.0])
    return np.array(
        [9 - mujoco.mj_ray(model, data, np.array([x, y, 9.0]), down, None, True, -1, None) for x, y in points]
    )


@pytest.mark.parametrize(
    ("kind", "steps", "slopes"),
    [("stairs", [4, 8, 12, 16], []), ("slopes", [], [10, 20, 30, 40]), ("mixed", [4, 8, 12, 16], [10, 20, 30, 40])],
)
def test_the_ridges_grow_level_by_level_to_what_the_keys_say(kind, steps, slopes):
    made = build(GO2_WALK, terrain=kind, stair_height=0.16, slope=0.4)
    rises = np.diff(true_heights(made, [(x, 3) for x in np.arange(0.005, 50, 0.01)]))
    assert sorted({round(100 * rise) for rise in rises if rise > 0.01}) == steps
    found, counts = np.unique((10_000 * rises[(rises > 1e-4) & (rises < 0.01)]).round(), return_counts=True)
    assert found[counts > 50].tolist() == slopes


@pytest.mark.parametrize("task", [GO2_WALK, G1_WALK], ids=["go2", "g1"])
def test_a_robot_starts_on_level_ground_at_every_height(task):
    made = build(task, 48, terrain="mixed", terrain_curriculum=False)
    world = after(made, 10)
    assert (world.foot_contacts > 0).all()
    assert (world.other_contacts == 0).all()
    assert world.foot_height.abs().max() < 0.015
    assert len((world.base_position[:, 2] - world.base_height).round(decimals=2).unique()) >= 7


def test_the_scan_turns_with_the_robot_and_has_mujocos_heights():
    made, ahead, left = build(GO2_WALK, 16, terrain="slopes", terrain_curriculum=False), (0, 1, 2), (-1.5, 0.5)
    world = after(made, 0)
    for position, quat, scan in zip(world.base_position, world.base_quat, world.height_scan(ahead, left), strict=True):
        points = [
            (position.numpy() + placed.matrix_of(quat.double().numpy()) @ (x, y, 0))[:2] for x in ahead for y in left
        ]
        assert scan.numpy() == pytest.approx(true_heights(made, points) - true_heights(made, [position[:2]]), abs=0.005)
    assert world.height_scan(ahead, left).abs().max() > 0.2


def test_the_scan_has_a_mirror_for_the_actor_and_for_the_critic():
    specs = [build(GO2_WALK, observations={name: 5}).spec for name in ("critic_height_scan", "height_scan")]
    assert [(spec.obs_dim, spec.critic_obs_dim) for spec in specs] == [(94, 96), (142, 96)]
    assert list(specs[0].symmetry.critic_obs.index[-6:]) == [92, 91, 90, 95, 94, 93]


def test_a_robot_goes_up_a_level_if_it_follows_its_command_and_down_if_it_does_not():
    made = build(GO2_WALK, 6, terrain="stairs")
    assert after(made, 0).base_position[:, 0].max() < 9.6
    progress = [[90, 100], [60, 100], [20, 100], [20, 100], [90, 100], [90, 100]]
    placed.set_state(made, age=[999] * 5 + [5], **{"terrain level": [1, 1, 1, 0, 2, 2], "terrain progress": progress})
    qpos = made.simulator.state().qpos
    qpos[4, 3:7] = torch.tensor([0, 1, 0, 0])
    made.simulator.place(torch.ones(6, dtype=torch.bool), qpos, torch.zeros(6, 18))
    step = made.step(torch.zeros(6, 12))
    assert step.metrics["curriculum/terrain_level"].tolist() == [2, 1, 0, 0, 1, 2]
    made.reset(torch.ones(6, dtype=torch.bool))
    assert ((after(made, 0).base_position[:, 0] + 0.1) // 9.6).tolist() == [2, 1, 0, 0, 1, 2]


def test_an_evaluation_takes_every_level_and_an_episode_ends_at_the_side():
    made = build(GO2_WALK, 32, terrain="stairs")
    made.begin_evaluation()
    made.reset(every := torch.ones(32, dtype=torch.bool))
    qpos = made.simulator.state().qpos
    assert ((qpos[:, 0] + 0.1) // 9.6).unique().tolist() == list(range(terrain.LEVELS))
    qpos[0, 1] = 24.1
    made.simulator.place(every, qpos, torch.zeros(32, 18))
    assert made.step(torch.zeros(32, 12)).truncated.nonzero().tolist() == [[0]]


def test_feet_that_a_model_pairs_with_its_floor_meet_the_stairs(tmp_path):
    changes = (
        made_up.give("default/geom", contype="0", conaffinity="0"),
        lambda root: [root.find(made_up.body(f"{leg}_paw") + "/geom").set("name", leg) for leg in made_up.LEGS],
        made_up.add("worldbody", '<geom name="plain" type="plane" size="0 0 1"/>'),
        made_up.add(".", '<contact><pair geom1="LEG" geom2="plain"/></contact>'),
    )
    world = after(build(made_up.robot(tmp_path, *changes), 8, terrain="stairs", terrain_curriculum=False))
    assert world.base_position[:, 2].max() > 0.5
    assert world.base_height.tolist() == pytest.approx([made_up.HEIGHT] * 8, abs=0.02)


def test_ridges_change_the_defaults_that_the_user_has_not_chosen(tmp_path):
    (tmp_path / "own.py").write_text(
        "from mpstrain.robots import *\n"
        "task = velocity_task(GO1).with_keys({'env.terrain': 'stairs', 'env.terms.foot_height.swing_height': 0.2})"
    )
    found = settings("own:task", "env.action_scale=0.5", cwd=tmp_path)
    names = "algo.max_iterations", "env.action_scale", "env.terms.foot_height.swing_height", "env.gait.hz"
    assert [float(found[name]) for name in names] == pytest.approx([13500, 0.5, 0.2, 2], rel=0.01)
    assert (found["algo.updates_per_step"], found["env.penalty_scale"].replace(" ", "")) == ("6", "[1.0,1.0]")
    assert [float(found[f"env.observations.{name}"]) for name in ("height_scan", "critic_height_scan")] == [0, 5]


def test_a_key_of_other_ground_is_refused():
    words = "train", "--task=go2_walk_flat", "--dry-run", "env.terrain=stairs", "env.slope=0.1"
    assert "env.slope has no effect while env.terrain is stairs" in mpstrain(*words, code=2).stderr
