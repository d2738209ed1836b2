"""Commands, standing, history and the measures of a velocity task."""

import math

import numpy as np
import pytest
import torch

from mpstrain.results.evaluate import evaluate
from tests.robots import placed
from tests.robots.placed import JOINTS, STEP_SECONDS, part
from tests.robots.test_walk_terms import Situation, step


def test_commands_change_within_an_episode_after_the_given_time_and_a_share_of_them_is_to_stand():
    keys = {"commands.seconds": [0.1, 0.2], "commands.standing_share": 0.3, "commands.zero_share": 0.2}
    keys |= {"commands.limit_share": 0, "commands.dead_band": 0, "history": 1}
    task, commands = placed.build("go1_walk_flat", 64, **keys, **{"commands.vx": [2, 3]}), []
    for _ in range(60):
        commands.append(task.step(torch.zeros(64, 12)).observation.actor[:, -5:-2].numpy())
    commands = np.array(commands)
    moving = commands[commands.any(axis=2)]
    assert len(moving) / (60 * 64) == pytest.approx(0.7, abs=0.06)
    assert (moving == 0).mean(axis=0) == pytest.approx([0.2] * 3, abs=0.06)
    assert (moving[:, 0][moving[:, 0] != 0].min(), moving[:, 0].max()) == pytest.approx((2, 3), abs=0.05)
    turns = commands[..., 2]
    lasted = [np.count_nonzero(turns == turn) for turn in np.unique(turns[15:45]) if turn]
    assert (min(lasted), max(lasted)) == (6, 10)


@pytest.mark.parametrize("share", [0, 0.6])
def test_a_share_of_the_commands_lies_at_each_end_of_the_range_and_none_beyond(share):
    keys = {"commands.limit_share": share, "commands.standing_share": 0, "commands.zero_share": 0, "history": 1}
    task = placed.build("go1_walk_flat", 64, **keys, **{"commands.vx": [1, 3], "commands.seconds": [0.02, 0.02]})
    speeds = torch.cat([task.step(torch.zeros(64, 12)).observation.actor[:, -5].clone() for _ in range(20)]).numpy()
    assert [(speeds == end).mean() for end in (1, 3)] == pytest.approx([share / 2] * 2, abs=0.05)
    assert (speeds.min(), speeds.mean(), speeds.max()) == pytest.approx((1, 2, 3), abs=0.08)


def test_a_step_is_paid_by_the_command_that_the_actor_saw_and_not_by_the_next():
    keys = {"commands.vx": [5, 5], "commands.standing_share": 0, "commands.zero_share": 0, "terms.miss.seconds": 0}
    task = placed.build("g1_walk_flat", **keys, **{"rewards.velocity": 1})
    found = step(task, Situation(command=(0, 0, 0)), command_ends=1)
    assert (part(found, "velocity"), found.observation.actor[0, 93]) == pytest.approx((STEP_SECONDS, 5), rel=1e-3)


@pytest.mark.parametrize(("command", "stands"), [((0, 0, 0), True), ((0, 0, 0.1), False)])
def test_at_a_command_of_zero_the_clock_pauses_both_feet_belong_down_and_the_pose_counts(command, stands):
    keys = {"rewards.foot_height": 1, "rewards.fidget": 1, "terms.foot_height.width": 0.1, "gait.hz": 1.5}
    task = placed.build("g1_walk_flat", **keys, **{"terms.foot_height.swing_height": 0.1})
    found = step(task, Situation(height=0.76, angles=placed.joints(elbow=0.1), command=command, phase=(0.44, -0.56)))
    assert found.observation.actor[0, 96:98].tolist() == pytest.approx([0, 0] if stands else [-1, 0], abs=1e-6)
    assert part(found, "foot_height") == pytest.approx(STEP_SECONDS * math.exp(0 if stands else -1), rel=0.05)
    assert part(found, "fidget") == pytest.approx(STEP_SECONDS * 2 * 0.1**2 * stands, rel=0.05)


@pytest.mark.parametrize("gap", [0.1, 0.3])
def test_the_g1_pays_for_what_its_feet_lack_of_the_gap_whichever_way_it_faces(gap):
    standing = placed.plain_data(placed.plain_model(), Situation().qpos)
    width = standing.body("left_ankle_roll_link").xpos[1] - standing.body("right_ankle_roll_link").xpos[1]
    assert 0.1 < width < 0.3
    task = placed.build("g1_walk_flat", **{"rewards.close_feet": 1, "terms.close_feet.gap": gap})
    found = step(task, Situation(orientation=placed.rotation(placed.Z, 2)))
    assert part(found, "close_feet") == pytest.approx(STEP_SECONDS * max(0, gap - width), rel=1e-2)


def test_the_g1_pays_for_the_roll_and_yaw_of_its_hips_and_not_for_their_pitch():
    task = placed.build("g1_walk_flat", **{"rewards.hip_twist": 1})
    found = step(task, Situation(angles=placed.joints(hip_roll=0.1, hip_yaw=0.2, hip_pitch=0.3)))
    assert part(found, "hip_twist") == pytest.approx(STEP_SECONDS * 2 * (0.1**2 + 0.2**2), rel=1e-2)


@pytest.mark.parametrize(("lift", "turn", "expected"), [(0.5, 0, 4), (0.5, 0.1, 0), (0, 0, 0)])
def test_the_go1_pays_for_each_foot_in_the_air_while_it_is_told_to_stand(lift, turn, expected):
    task = placed.build("go1_walk_flat", **{"rewards.restless": 1})
    qpos = placed.qpos_of(
        (0, 0, task.robot_model.standing_height - 0.005 + lift), np.eye(3), task.robot_model.standing_pose
    )
    task.simulator.place(torch.tensor([True]), torch.tensor(qpos[None], dtype=torch.float32), torch.zeros(1, 18))
    placed.set_state(task, command=(0, 0, turn))
    assert part(task.step(torch.zeros(1, 12)), "restless") == pytest.approx(STEP_SECONDS * expected)


def test_rewards_and_measures_follow_running_means_of_the_miss():
    keys = {
        f"terms.{term}.{name}": v for term in ("velocity", "yaw_rate") for name, v in (("width", 0.4), ("power", 1))
    }
    task = placed.build(
        "g1_walk_flat", **keys, **{"rewards.velocity": 1, "rewards.yaw_rate": 1, "terms.miss.seconds": 0.2}
    )
    drifting = Situation(qvel=np.concatenate(((0.5, 0.4, 0), np.zeros(3 + JOINTS))), command=(0.2, 0, 0.6))
    for _ in range(10):
        found = step(task, drifting)
        drifting.miss = placed.state_of(task, "miss")[0].tolist()
    paid, measured = 1 - 0.9**10, 1 - 0.96**10
    assert part(found, "velocity") == pytest.approx(STEP_SECONDS * math.exp(-0.5 * paid / 0.4), rel=1e-3)
    assert part(found, "yaw_rate") == pytest.approx(STEP_SECONDS * math.exp(-0.6 * paid / 0.4), rel=1e-3)
    assert found.observation.critic[0, 101:104].tolist() == pytest.approx(
        2 * paid * np.array([0.3, 0.4, -0.6]), rel=1e-3
    )
    errors = [found.metrics[f"task/{name}_error"].item() for name in ("velocity", "yaw_rate")]
    assert errors == pytest.approx([0.5 * measured, 0.6 * measured], rel=1e-3)
    assert task.reset(torch.tensor([True])).critic[0, 101:104].tolist() == [0, 0, 0]


def test_falls_count_episodes_and_an_evaluation_counts_only_those_that_it_was_asked_for():
    task = placed.build("go1_walk_flat", 4, episode_seconds=1, **{"terms.fallen.height": 0.2})
    # The first and the last robot fold their legs.
    actions = torch.tensor([[0, 1, -2.0] * 4, [0] * 12, [0] * 12, [0, 1, -2] * 4])
    evaluation, measures, _ = evaluate(task, lambda _: actions, torch.ones(4, dtype=torch.bool), 3)
    assert measures["falls"] == pytest.approx(1 / 3)
    assert 100 / 3 < evaluation.mean_length < 45


def test_the_history_holds_the_latest_observations_and_only_a_new_episode_loses_its_own():
    plain, long = (placed.build("go1_walk_flat", 2, history=length) for length in (1, 3))
    seen, mask = [], torch.tensor([True, False])
    for action in torch.rand(3, 2, 12) / 5:
        seen.insert(0, plain.step(action).observation.actor.clone())
        found = long.step(action).observation
    assert torch.equal(found.actor, torch.cat(seen, dim=1))
    assert found.critic.shape == (2, plain.spec.critic_obs_dim)
    assert torch.equal(long.reset(mask).actor[0], plain.reset(mask).actor[0].repeat(3))
    assert torch.equal(long.step(action).observation.actor[1, 47:], torch.cat(seen[:2], dim=1)[1])
    assert long.spec.symmetry.obs.index[47:94] == [47 + index for index in plain.spec.symmetry.obs.index]


def test_the_go1_trots_and_the_g1_sees_two_observations_of_98():
    phase = placed.state_of(placed.build("go1_walk_flat"), "phase")[0]
    assert (phase - phase[0]).abs().tolist() == pytest.approx([0, 1, 1, 0], abs=1e-6)
    spec = placed.build("g1_walk_flat").spec
    assert spec.obs_dim == 2 * 98
    assert [(term["size"], term["scale"]) for term in spec.deployment["observation"]] == [
        (3, 0.25),
        (3, 1),
        (29, 1),
        (29, 0.05),
        (29, 1),
        (3, 1),
        (2, 1),
    ]
