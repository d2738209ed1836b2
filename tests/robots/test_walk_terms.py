"""Walking's rewards and episode ends on placed states, against their formulas on a step of plain MuJoCo.

The terms about the feet's contacts are in test_gait_terms.py.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from tests.robots import placed
from tests.robots.placed import JOINTS, STANDING, STEP_SECONDS, X, Y, Z, ending, joints, part, rotation

WEIGHTS = {
    "velocity": 8,
    "lag": -10,
    "yaw_rate": 8.5,
    "foot_height": 4,
    "alive": 8,
    "sway": -0.125,
    "tilt": -10,
    "action_rate": -0.5,
    "foot_tilt": -8,
    "pose": -0.06,
    "hip_twist": -3,
}
ACTION_SCALE = 1.3
# A run has no curriculum unless it asks for one, such as this.
LEAST_SCALE, MOST_SCALE = 1 / 16, 1 / 8
CURRICULUM = {"penalty_scale": [LEAST_SCALE, MOST_SCALE]}
# The velocity error is a running mean over 0.2 s, in which one step has this share.
SHARE = STEP_SECONDS / 0.2
FEET = ("left_ankle_roll_link", "right_ankle_roll_link")
LEG_COSTS = {"hip_pitch": 0.01, "hip_roll": 1, "hip_yaw": 5, "knee": 0.01, "ankle": 5}
# A control step's share of the 1.95 Hz clock, whose phase runs from -1 to 1.
PHASE_STEP = 2 * 1.95 * STEP_SECONDS


@dataclass
class Situation:
    """Unless told otherwise: at rest in the air, with motors that hold the pose. So a step changes next to nothing."""

    height: float = 2
    orientation: np.ndarray = field(default_factory=lambda: np.eye(3))
    angles: np.ndarray = field(default_factory=STANDING.copy)
    qvel: np.ndarray = field(default_factory=lambda: np.zeros(6 + JOINTS))
    action: np.ndarray = None
    last_action: np.ndarray = field(default_factory=lambda: np.zeros(JOINTS))
    command: tuple = (0, 0, 0)
    phase: tuple = (-0.5, 0.5)
    miss: tuple = (0, 0, 0)
    age: int = 0

    def __post_init__(self):
        self.qpos = placed.qpos_of((1, -2, self.height), self.orientation, self.angles)
        if self.action is None:
            self.action = (self.angles - STANDING) / ACTION_SCALE


def build(worlds=1, **keys):
    return placed.build("g1_walk_flat", worlds, **keys)


def stumbling(seed):
    """Turned, leaning and moving just above the floor, so that no term is near 0 or near its most."""
    random = np.random.default_rng(seed)
    orientation = rotation(Z, 2 + seed) @ rotation((1, 2, 0), 0.25)
    return Situation(
        height=0.8,
        orientation=orientation,
        angles=STANDING + random.uniform(-0.2, 0.2, JOINTS),
        qvel=np.concatenate((orientation @ (0.6, -0.2, 0.1), (1.2, -1.5, 0.4), random.uniform(-1, 1, JOINTS))),
        action=random.uniform(-0.15, 0.15, JOINTS),
        last_action=random.uniform(-0.15, 0.15, JOINTS),
        command=(0.8 - 0.1 * seed, -0.3, 0.6),
        phase=(0.3 + 0.1 * seed, -0.7 + 0.1 * seed),
        miss=(0.2, -0.1 * seed, 0.3),
    )


def step(task, *situations, penalty_scale=1, mean_length=400, command_ends=10**6):
    names = ("qpos", "qvel", "action", "last_action", "command", "phase", "miss", "age")
    arrays = {name: np.array([getattr(situation, name) for situation in situations]) for name in names}
    return placed.step_from(
        task, **arrays, penalty_scale=penalty_scale, mean_length=mean_length, command_ends=command_ends
    )


def plain_terms(model, situation):
    data = placed.plain_step(model, situation.qpos, situation.qvel, STANDING + ACTION_SCALE * situation.action)
    pelvis, spin, command = placed.matrix_of(data.qpos[3:7]), data.qvel[3:6], np.array(situation.command)
    error = np.append((pelvis.T @ data.qvel[:3])[:2], spin[2]) - command
    miss = (1 - SHARE) * np.array(situation.miss) + SHARE * error
    # Standing, an ankle is 3.5 cm above the floor.
    lifts = np.array([data.body(foot).xpos[2] - 0.035 for foot in FEET])
    swings = [0.095 * max(0, math.sin(math.pi * (phase + PHASE_STEP))) ** 2 for phase in situation.phase]
    names = [model.joint(1 + index).name for index in range(JOINTS)]
    costs = [next((cost for word, cost in LEG_COSTS.items() if word in name), 50) for name in names]
    return {
        "velocity": math.exp(-math.hypot(*miss[:2]) / 0.35),
        "lag": math.hypot(*miss[:2]),
        "yaw_rate": math.exp(-abs(miss[2]) / 0.4),
        "foot_height": math.exp(-(math.dist(lifts, swings) ** 2) / 0.05**2),
        "alive": 1,
        "sway": spin[0] ** 2 + spin[1] ** 2,
        # The squared sine of the angle from upright.
        "tilt": 1 - pelvis[2, 2] ** 2,
        "action_rate": math.dist(situation.action, situation.last_action) ** 2,
        "foot_tilt": sum(1 - data.body(foot).xmat[8] ** 2 for foot in FEET),
        "pose": np.dot(costs, (data.qpos[7:] - STANDING) ** 2),
        "hip_twist": np.dot(
            ["hip_roll" in name or "hip_yaw" in name for name in names], (data.qpos[7:] - STANDING) ** 2
        ),
    }


def plain_parts(model, situation, penalty_scale, weights=WEIGHTS):
    return {
        name: STEP_SECONDS * weights[name] * (penalty_scale if weights[name] < 0 and name != "lag" else 1) * value
        for name, value in plain_terms(model, situation).items()
    }


@pytest.fixture(scope="module")
def model():
    return placed.plain_model(self_friction=True, stiff_joints="waist_roll|waist_pitch", stiffness=7)


@pytest.fixture(scope="module")
def walk():
    """Shared, since `step` sets all the state that a test depends on."""
    return build()


@pytest.fixture(scope="module")
def eased_walk():
    return build(**CURRICULUM)


@pytest.mark.parametrize("penalty_scale", [1, 0.5])
@pytest.mark.parametrize("term", WEIGHTS)
def test_each_term_pays_its_formula_times_its_weight_and_only_eased_penalties_are_scaled(
    walk, model, term, penalty_scale
):
    for situation in map(stumbling, range(3)):
        expected = plain_parts(model, situation, penalty_scale)[term]
        assert abs(expected) > 1e-4, "this state says too little of the term"
        assert part(step(walk, situation, penalty_scale=penalty_scale), term) == pytest.approx(expected, rel=1e-3)


def test_a_knee_costs_once_it_is_within_a_twentieth_of_its_range_from_its_stop(walk, model):
    low, high = model.joint("left_knee_joint").range
    angles = STANDING.copy()
    angles[3] = low + 0.05 * (high - low) - 0.1
    assert part(step(walk, Situation()), "joint_limits") == 0
    assert part(step(walk, Situation(angles=angles)), "joint_limits") == pytest.approx(
        -6 * 0.1 * STEP_SECONDS, rel=0.02
    )


def test_each_worlds_reward_is_the_sum_of_its_own_terms_by_the_weights_that_were_set(model):
    changed = {"velocity": 7, "alive": -3, "tilt": 0}
    of_the_feet = dict.fromkeys(("slip", "missteps", "stray_contact", "close_feet", "joint_limits"), 0)
    task = build(3, **{f"env.rewards.{name}": weight for name, weight in (changed | of_the_feet).items()})
    situations = [stumbling(seed) for seed in range(3)]
    expected = [plain_parts(model, situation, 1, WEIGHTS | changed) for situation in situations]
    found = step(task, *situations)
    assert found.reward.tolist() == pytest.approx([sum(parts.values()) for parts in expected], abs=1e-5)
    assert {name: part(found, name) for name in WEIGHTS} == pytest.approx(
        {name: np.mean([parts[name] for parts in expected]) for name in WEIGHTS}, abs=1e-5
    )


@pytest.mark.parametrize(
    ("command", "world_velocity", "miss"),
    [
        pytest.param((0.5, 0, 0), 0.5 * Y, 0, id="forward"),
        pytest.param((0.5, 0, 0), -0.5 * Y, 1, id="backward-when-told-forward"),
        pytest.param((0.5, 0, 0), 0.5 * X, math.sqrt(0.5), id="along-the-worlds-x-when-told-forward"),
        pytest.param((0, 0.4, 0), -0.4 * X, 0, id="left"),
        pytest.param((0, 0.4, 0), 0.4 * X, 0.8, id="right-when-told-left"),
    ],
)
def test_a_robot_that_faces_the_worlds_y_axis_is_commanded_in_its_own_frame(walk, command, world_velocity, miss):
    qvel = np.concatenate((world_velocity, np.zeros(3 + JOINTS)))
    found = step(walk, Situation(orientation=rotation(Z, math.pi / 2), qvel=qvel, command=command))
    assert part(found, "velocity") == pytest.approx(STEP_SECONDS * 8 * math.exp(-SHARE * miss / 0.35), rel=1e-3)


@pytest.mark.parametrize("turn", [0.5, -0.5])
def test_a_positive_yaw_command_asks_for_a_turn_to_the_left(walk, turn):
    qvel = np.concatenate((np.zeros(3), turn * Z, np.zeros(JOINTS)))
    found = step(walk, Situation(qvel=qvel, command=(0, 0, 0.5)))
    assert part(found, "yaw_rate") == pytest.approx(
        STEP_SECONDS * 8.5 * math.exp(-SHARE * abs(turn - 0.5) / 0.4), rel=0.02
    )


def test_the_actor_sees_the_command_that_it_is_paid_for_and_a_clock_that_wraps(walk):
    found = step(walk, Situation(command=(0.7, -0.2, 0.4), phase=(0.98, -0.02)))
    newest, angle = found.observation.actor[0].chunk(2)[0], math.pi * (0.98 + PHASE_STEP + 1)
    assert newest[-5:].tolist() == pytest.approx([0.7, -0.2, 0.4, math.sin(angle), math.cos(angle)], abs=1e-6)
    assert placed.state_of(walk, "phase")[0].tolist() == pytest.approx([PHASE_STEP - 1.02, PHASE_STEP - 0.02], abs=1e-6)


def test_new_episodes_draw_commands_over_the_documented_ranges_with_the_feet_half_a_cycle_apart():
    task = build(256)
    command, phase = (placed.state_of(task, name).numpy() for name in ("command", "phase"))
    assert command.min(axis=0) == pytest.approx([-0.6, -0.4, -0.8], abs=0.05)
    assert command.max(axis=0) == pytest.approx([1, 0.4, 0.8], abs=0.05)
    assert abs(phase[:, 0] - phase[:, 1]) == pytest.approx(1, abs=1e-6)


def test_the_action_rate_is_counted_from_the_step_before(walk):
    step(walk, Situation(action=np.full(JOINTS, 0.2)))
    second = walk.step(torch.full((1, JOINTS), -0.1))
    assert part(second, "action_rate") == pytest.approx(STEP_SECONDS * -0.5 * JOINTS * 0.3**2, rel=1e-4)


@pytest.mark.parametrize("axis", [X, -X, Y, -Y], ids=["right", "left", "forward", "backward"])
@pytest.mark.parametrize(("degrees", "expected"), [(64, set()), (66, {"terminated"})], ids=["64", "66"])
def test_a_tilt_beyond_65_degrees_terminates(walk, axis, degrees, expected):
    orientation = rotation(Z, 1) @ rotation(axis, math.radians(degrees))
    assert ending(step(walk, Situation(orientation=orientation))) == expected


@pytest.mark.parametrize(("height", "expected"), [(0.51, set()), (0.49, {"terminated"})], ids=["above", "below"])
def test_a_pelvis_below_50_cm_terminates_though_it_is_upright(walk, height, expected):
    # With its legs straight out in front, the robot is clear of the floor, and falls 2 mm in the step.
    sitting = joints(hip_pitch=-1.3, knee=-0.6)
    assert ending(step(walk, Situation(height=height, angles=sitting))) == expected


@pytest.mark.parametrize(("age", "expected"), [(998, set()), (999, {"truncated"})], ids=["999th", "1000th"])
def test_the_step_that_completes_20_seconds_truncates_and_does_not_terminate(walk, age, expected):
    assert ending(step(walk, Situation(age=age))) == expected


def test_a_termination_that_is_turned_off_ends_nothing():
    assert ending(step(build(**{"terminations.fallen": False}), Situation(orientation=rotation(Y, 1.5)))) == set()


def test_a_fall_in_the_last_step_still_terminates(walk):
    assert "terminated" in ending(step(walk, Situation(orientation=rotation(Y, 1.5), age=999)))


def test_penalties_start_in_full_or_at_the_low_end_of_a_curriculum():
    assert [placed.state_of(build(**keys), "penalty_scale").item() for keys in ({}, CURRICULUM)] == [1, LEAST_SCALE]


def test_an_evaluation_counts_the_penalties_in_full_however_short_its_episodes():
    go2, found = placed.build("go2_walk_flat"), []
    for begin in (lambda: None, go2.begin_evaluation):
        begin()
        go2.reset(torch.ones(1, dtype=torch.bool))
        found += [go2.step(torch.zeros(1, 12)).metrics["curriculum/penalty_scale"].item() for _ in range(2)]
    assert found == [0.5, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("mean_length", "before", "after"),
    [
        pytest.param(751, 0.1, 0.1 * 1.001, id="rises-above-750"),
        pytest.param(749, 0.1, 0.1, id="holds-below-750"),
        pytest.param(151, 0.1, 0.1, id="holds-above-150"),
        pytest.param(149, 0.1, 0.1 * 0.999, id="falls-below-150"),
        pytest.param(1000, MOST_SCALE, MOST_SCALE, id="stops-at-an-eighth"),
        pytest.param(0, LEAST_SCALE, LEAST_SCALE, id="stops-at-a-sixteenth"),
    ],
)
def test_the_penalty_scale_follows_the_mean_length_of_episodes(eased_walk, mean_length, before, after):
    found = step(eased_walk, Situation(), penalty_scale=before, mean_length=mean_length)
    assert placed.state_of(eased_walk, "penalty_scale").item() == pytest.approx(after, rel=1e-6)
    assert found.metrics["curriculum/penalty_scale"].item() == pytest.approx(after, rel=1e-6)


def test_falls_and_time_outs_each_move_the_mean_length_by_one_worlds_share():
    task = build(4)
    fallen, timed_out = Situation(orientation=rotation(Y, 1.5), age=99), Situation(age=999)
    step(task, fallen, timed_out, Situation(age=10), Situation(age=700), mean_length=400)
    assert placed.state_of(task, "mean_length").item() == pytest.approx(400 + (100 - 400) / 4 + (1000 - 400) / 4)
