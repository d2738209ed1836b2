"""What today's robot tasks observe, randomise and ask of the feet."""

import math

import numpy as np
import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.config.registry import TASKS
from mpstrain.env import Context
from mpstrain.robots import G1_WALK, GO1_WALK, Reward
from mpstrain.tasks.loader import build_environment
from tests.robots import placed
from tests.robots.made_up import after
from tests.robots.placed import STEP_SECONDS, X, part, rotation
from tests.robots.test_walk_terms import FEET, PHASE_STEP, Situation, step

ROBOT_TASKS = ("g1_walk_flat", "go1_walk_flat", "g1_motion_tracking")
# Unitree's runner has a term for each of these. It knows no position, no linear velocity and no contact.
STOCK = {
    "base_angular_velocity",
    "gravity",
    "joint_position_minus_standing_pose",
    "joint_velocity",
    "last_action",
    "command_vx_vy_yaw_rate",
    "gait_clock",
    "reference_joint_position",
    "reference_joint_velocity",
    "reference_anchor_x_and_y_axes_in_anchor_frame",
}
ON_THE_FLOOR, IN_THE_AIR = 0.75, 2
WALKING = (0.5, 0, 0)


def context(worlds):
    return Context(num_envs=worlds, seed=0, device=torch.device("cpu"), simulator="mujoco")


@pytest.mark.parametrize("task", ROBOT_TASKS)
def test_the_actor_sees_a_history_of_what_a_stock_controller_supplies(task):
    described = placed.build(task).spec.deployment
    assert {term["name"] for term in described["observation"]} <= STOCK
    assert described["history"] > 1


@pytest.mark.parametrize("task", ROBOT_TASKS)
def test_every_usual_randomisation_is_on_and_one_key_turns_all_off(task):
    def states(keys):
        made = build_environment(task, keys, context(8))
        made.reset(torch.ones(8, dtype=torch.bool))
        for count in range(10):
            made.step(torch.full((8, made.spec.action_dim), count / 100))
        return made.simulator.state().qpos

    assert all(TASKS[task].options().randomize.model_dump(exclude={"strength", "twist_friction"}).values())
    assert torch.equal(states({"env.randomize.enabled": False}), states(placed.UNVARIED))
    assert not torch.equal(states({}), states(placed.UNVARIED))


@pytest.mark.parametrize("task", [G1_WALK, GO1_WALK])
def test_a_built_in_term_and_a_users_own_pay_the_same_at_the_same_weight(task):
    built_in = next(term for term in task.terms if term.name == "action_rate")
    made = task.with_terms(Reward("own", built_in.function, -3))(context(1), rewards={"action_rate": -3})
    made.reset(torch.ones(1, dtype=torch.bool))
    made.state["penalty_scale"].fill_(made.options.penalty_scale[1])
    found = made.step(torch.full((1, made.spec.action_dim), 0.1))
    assert part(found, "action_rate") == part(found, "own") < 0


def test_the_clock_is_the_sine_and_cosine_of_the_time_and_runs_on_while_the_robot_stands():
    task = placed.build("go1_walk_flat", history=1, **{"gait.hz": 2})
    placed.set_state(task, phase=[0, -1, -1, 0], command_ends=99)
    for count in range(1, 31):
        stands = 10 <= count < 20
        placed.set_state(task, command=(0, 0, 0) if stands else WALKING)
        angle = math.tau * 2 * count * STEP_SECONDS
        expected = [0, 0] if stands else [math.sin(angle), math.cos(angle)]
        assert task.step(torch.zeros(1, 12)).observation.actor[0, -2:].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("offsets", "expected"), [([0.5, 0, 0, 0.5], [-1, -1]), ([0, 0, 0.5, 0.5], [1, 1]), ([0, 0.25, 0.5, 0.75], None)]
)
def test_the_clocks_mirror_follows_from_the_gait(offsets, expected):
    symmetry = placed.build("go1_walk_flat", **{"gait.offsets": offsets}).spec.symmetry
    assert (symmetry and list(symmetry.obs.sign[-2:])) == expected


def test_the_walking_g1_holds_its_torso_and_arms_and_says_where_it_sees_its_last_action():
    task = placed.build("g1_walk_flat", **{"observations.last_action": 3})
    held = [name for name, high in zip(task.robot_model.joints, task.spec.action_high, strict=True) if not high]
    assert held == task.robot_model.joints[13:]
    (first, scale), action = task.spec.last_action, torch.rand(1, 29) / 10
    assert torch.allclose(task.step(action).observation.actor[:, first : first + 29], scale * action)
    for pattern, said in (("tail", "no joint matches"), ("(", "no regular expression")):
        with pytest.raises(InputError, match=said):
            placed.build("g1_walk_flat", held_joints=pattern)


def test_a_stiffer_joint_has_its_gains_in_the_simulator_and_in_the_export():
    task = placed.build("go2_walk_flat", stiff_joints="FL_calf|FR_calf", stiffness=4)
    front, rear = [(20, 1), (20, 1), (160, 4)], [(20, 1), (20, 1), (40, 2)]
    expected, facts = np.array(2 * front + 2 * rear), task.spec.deployment
    assert np.transpose([facts["kp"], facts["kv"]]) == pytest.approx(expected)
    assert -task.robot_model.model.actuator_biasprm[:, 1:3] == pytest.approx(expected)
    for pattern, said in (("tail", "no joint matches"), ("(", "no regular expression")):
        with pytest.raises(InputError, match=said):
            placed.build("go2_walk_flat", stiff_joints=pattern)


@pytest.mark.parametrize(("friction", "strength"), [(0.5, 0.8), (None, 1.1), (None, None)])
def test_the_critic_alone_is_told_the_floors_grip_and_the_motors_strength(friction, strength):
    def seen(scale):
        keys = {"randomize.friction": friction and [friction] * 2, "randomize.strength": strength and [strength] * 2}
        go2 = placed.build("go2_walk_flat", **keys, **{"observations.grip_and_strength": scale})
        return go2.step(torch.zeros(1, 12)).observation

    told, untold = seen(2), seen(0)
    assert (told.critic[0, -2:] / 2).exp().tolist() == pytest.approx([friction or 1, strength or 1])
    assert told.actor.shape == untold.actor.shape


def test_the_critic_sees_the_feet_from_the_base_whichever_way_it_faces():
    standing = placed.plain_data(placed.plain_model(), Situation().qpos)
    ahead, apart, _ = standing.body(FEET[0]).xpos - standing.qpos[:3]
    found = step(placed.build("g1_walk_flat"), Situation(orientation=rotation(placed.Z, 2)))
    assert (found.observation.critic[0, -9:-5] / 5).tolist() == pytest.approx([ahead, ahead, apart, apart], abs=1e-3)


def test_no_command_is_drawn_inside_the_dead_band():
    keys = {f"commands.{name}": [-0.1, 0.1] for name in ("vx", "vy", "yaw_rate")} | {"commands.standing_share": 0}
    keys["commands.limit_share"] = 0
    sizes = placed.state_of(placed.build("go1_walk_flat", 64, **keys), "command").norm(dim=1)
    assert 10 < (sizes == 0).sum() == (sizes < 0.1).sum() < 54


@pytest.fixture(scope="module")
def walk():
    weights = {f"rewards.{name}": -1 for name in ("slip", "missteps", "stray_contact")}
    return placed.build("g1_walk_flat", **weights)


@pytest.mark.parametrize(("height", "age", "counts"), [(ON_THE_FLOOR, 5, 1), (IN_THE_AIR, 5, 0), (ON_THE_FLOOR, 0, 0)])
def test_slip_is_the_speed_of_the_feet_that_are_down_and_a_new_episode_is_no_jump(walk, height, age, counts):
    situation = Situation(height=height, age=age)
    stepped = placed.plain_step(placed.plain_model(), situation.qpos, situation.qvel, placed.STANDING)
    before = np.array([stepped.body(foot).xpos[:2] for foot in FEET]) - [(0.003, 0.004), (0.01, 0)]
    placed.set_state(walk, foot_states=[*before.T.flat, *[0] * 6])
    expected = counts * (0.005 + 0.01) / STEP_SECONDS
    assert part(step(walk, situation, penalty_scale=1), "slip") == pytest.approx(-STEP_SECONDS * expected, abs=1e-5)


@pytest.mark.parametrize(("lift", "counts"), [(-0.004, 0), (0.01, 1), (0.03, 0)])
def test_scuff_is_the_speed_of_the_feet_that_are_just_off_the_ground(lift, counts):
    go2 = placed.build("go2_walk_flat", penalty_scale=[1, 1])
    qpos = go2.simulator.state().qpos.clone()
    qpos[:, 2] += lift + 0.002
    qpos[:, 7:] = torch.tensor(go2.spec.deployment["standing_pose"])
    # The second step ends where the first did, and is told that each foot came from 2 cm away.
    for _ in range(2):
        go2.state["foot_states"][:, :4] -= 0.02
        go2.simulator.place(torch.ones(1, dtype=torch.bool), qpos, torch.zeros(1, 18))
        paid = part(go2.step(torch.zeros(1, 12)), "scuff")
    assert paid == pytest.approx(-8 * 2 * 0.02 * counts, abs=1e-4)


def test_friction_on_the_go2s_turning_slows_it_by_its_torque():
    def spin_after_a_step(torque):
        go2 = placed.build("go2_walk_flat", 16, **{"randomize.twist_friction": torque})
        qpos, qvel = go2.simulator.state().qpos + torch.eye(1, 19).roll(2), 2 * torch.eye(1, 18).roll(5).repeat(16, 1)
        go2.simulator.place(torch.ones(16, dtype=torch.bool), qpos, qvel)
        go2.step(torch.zeros(16, 12))
        return go2.simulator.state().qvel[:, 5]

    # The Go2's inertia about the vertical is about 0.5 kg m^2.
    slowed = (spin_after_a_step(0) - spin_after_a_step(4)) * 0.5 / STEP_SECONDS
    assert 0 < slowed.min() < 1
    assert 3 < slowed.max() < 6


@pytest.mark.parametrize("seconds", [0.1, 0.4])
def test_pushes_come_as_often_as_they_are_asked_for(seconds):
    go2 = placed.build("go2_walk_flat", 512, **{"randomize.push_speed": 1, "randomize.push_seconds": seconds})
    in_the_air = go2.simulator.state().qpos + torch.eye(1, 19).roll(2)
    go2.simulator.place(torch.ones(512, dtype=torch.bool), in_the_air, torch.zeros(512, 18))
    go2.step(torch.zeros(512, 12))
    pushed = go2.simulator.state().qvel[:, :2].norm(dim=1) > 0.05
    assert pushed.float().mean() == pytest.approx(STEP_SECONDS / seconds, rel=0.4)


@pytest.mark.parametrize("friction", [0.4, 1.5])
@pytest.mark.parametrize("task", ["g1_walk_flat", "go1_walk_flat", "go2_walk_flat"])
def test_the_floor_bears_a_robots_feet_at_any_friction(task, friction):
    robot = placed.build(task, **{"randomize.friction": [friction] * 2})
    assert after(robot, 20).foot_height.min() > -0.008


@pytest.mark.parametrize(
    ("height", "phase", "command", "wrong"),
    [
        pytest.param(ON_THE_FLOOR, 0.5, WALKING, 1, id="down-in-a-swing"),
        pytest.param(ON_THE_FLOOR, 0.1, WALKING, 0, id="still-down-as-a-swing-begins"),
        pytest.param(IN_THE_AIR, 0.5, WALKING, 1, id="up-in-a-stance"),
        pytest.param(ON_THE_FLOOR, 0.5, (0, 0, 0), 0, id="standing"),
        pytest.param(IN_THE_AIR, 0.5, (0, 0, 0), 2, id="up-when-told-to-stand"),
    ],
)
def test_a_foot_that_disagrees_with_the_clock_costs(walk, height, phase, command, wrong):
    situation = Situation(height=height, command=command, phase=(phase - PHASE_STEP, phase - 1 - PHASE_STEP))
    assert part(step(walk, situation, penalty_scale=1), "missteps") == pytest.approx(-STEP_SECONDS * wrong)


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        pytest.param(Situation(height=ON_THE_FLOOR), 0, id="feet"),
        pytest.param(Situation(height=0.05, orientation=rotation(placed.Y, -math.pi / 2)), 1, id="back"),
        pytest.param(
            Situation(
                height=0.73, orientation=rotation(X, math.pi), angles=placed.joints(shoulder_pitch=-3, elbow=0.9)
            ),
            1,
            id="hands",
        ),
    ],
)
def test_any_contact_but_a_foots_costs_and_is_measured(walk, situation, expected):
    found = step(walk, situation, penalty_scale=1)
    assert part(found, "stray_contact") == pytest.approx(-STEP_SECONDS * expected)
    assert found.metrics["task/stray_contact"].item() == expected
