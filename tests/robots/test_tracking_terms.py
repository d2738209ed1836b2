"""Tracking's rewards and episode ends on placed states, against their formulas on a step of plain MuJoCo.

The clip is made here. It flies, so that the floor plays no part, and it drifts, turns, leans and waves, so that no
two frames are alike.
"""

import math

import mujoco
import numpy as np
import pytest
import torch

from tests.robots import placed
from tests.robots.placed import JOINTS, STANDING, STEP_SECONDS, X, Y, Z, ending, joints, part, rotation

WEIGHTS = {
    "anchor_position": 1,
    "anchor_rotation": 0.5,
    "body_position": 2,
    "body_rotation": 1,
    "body_velocity": 1,
    "body_spin": 1,
    "action_rate": -0.1,
    "joint_limits": -2,
    "contacts": -0.1,
}
TORSO = "torso_link"
# The feet and the hands, each with the joint that swings it.
ENDS = {
    "left_ankle_roll_link": "left_hip_pitch",
    "right_ankle_roll_link": "right_hip_pitch",
    "left_wrist_yaw_link": "left_shoulder_pitch",
    "right_wrist_yaw_link": "right_shoulder_pitch",
}
LIMBS = [f"{side}_{link}_link" for side in ("left", "right") for link in ("hip_roll", "knee", "shoulder_roll", "elbow")]
BODIES = ("pelvis", TORSO, *LIMBS, *ENDS)
LAST_FRAME, FRAME = 120, 60
AT_REST = np.zeros(6 + JOINTS)


def clip_state(frame):
    """Its qpos and qvel. The limbs are half raised, so that each can be put both too high and too low."""
    time, drift, turn_rate, lean = frame * STEP_SECONDS, np.array([0.4, -0.3, 0.1]), 0.6, rotation(Y, 0.2)
    angles = joints(hip_pitch=-0.9, shoulder_pitch=-1.3) + 0.05 * math.sin(3 * time)
    qpos = placed.qpos_of(2 * Z + drift * time, rotation(Z, turn_rate * time) @ lean, angles)
    return qpos, np.concatenate((drift, lean.T @ (turn_rate * Z), np.full(JOINTS, 0.15 * math.cos(3 * time))))


def bodies_of(model, qpos, qvel=0, names=BODIES):
    """Positions, rotation matrices, and the linear and angular velocities at each centre of mass, in the world."""
    data = placed.plain_data(model, qpos, qvel)
    ids, twists = [model.body(name).id for name in names], np.zeros((len(names), 6))
    for body, twist in zip(ids, twists, strict=True):
        mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_BODY, body, twist, 0)
    return data.xpos[ids], data.xmat[ids].reshape(-1, 3, 3), twists[:, 3:], twists[:, :3]


@pytest.fixture(scope="module")
def model():
    return placed.plain_model()


@pytest.fixture(scope="module")
def clip_file(model, tmp_path_factory):
    frames = []
    for qpos, qvel in map(clip_state, range(LAST_FRAME + 1)):
        positions, matrices, velocities, spins = bodies_of(model, qpos, qvel)
        quats = [placed.quat_of(matrix) for matrix in matrices]
        frames.append((qpos[7:], qvel[6:], positions, quats, velocities, spins))
    names = ("joint_pos", "joint_vel", "body_pos_w", "body_quat_w", "body_lin_vel_w", "body_ang_vel_w")
    file = tmp_path_factory.mktemp("clip") / "flying.npz"
    np.savez(file, fps=50, body_names=BODIES, **dict(zip(names, zip(*frames, strict=True), strict=True)))
    return str(file)


def build(clip_file, worlds=1, **keys):
    """Actions count from the standing pose, so that a test can give any target whatever the frame."""
    keys = {"actions_from_clip": False, "action_scale": 2} | keys
    return placed.build("g1_motion_tracking", worlds, motion_file=clip_file, accept_odd_clips=True, **keys)


@pytest.fixture(scope="module")
def tracking(clip_file):
    """Shared, since each step sets all the state that a test depends on."""
    return build(clip_file)


def hold(task, qpos, frame=FRAME, age=0):
    """A step that reaches `frame`, from rest, with motors that hold the pose. In the air the robot falls 2 mm."""
    action = (qpos[7:] - STANDING) / 2
    return placed.step_from(task, qpos, AT_REST, action, action, frame=frame - 1, age=age)


def moved(qpos, shift=(0, 0, 0), turn=None, **changes):
    """`turn` is a rotation in the world, about the pelvis."""
    orientation = placed.matrix_of(qpos[3:7])
    return placed.qpos_of(
        qpos[:3] + shift, orientation if turn is None else turn @ orientation, joints(qpos[7:], **changes)
    )


def astray(seed):
    """qpos, qvel, action and last action: off the clip in every way, with two joints at opposite limits."""
    random, (qpos, qvel) = np.random.default_rng(seed), clip_state(FRAME - 1)
    turn = rotation(Z, 0.4 - 0.35 * seed) @ rotation((1, 1, 0), 0.2)
    qpos = moved(qpos, (0.15, -0.1, 0.08), turn, left_wrist_roll=1.9, right_wrist_roll=-1.9)
    qpos[7:] += random.uniform(-0.15, 0.15, JOINTS)
    action = (qpos[7:] - STANDING) / 2 + random.uniform(-0.03, 0.03, JOINTS)
    return qpos, qvel + random.uniform(-0.7, 0.7, len(qvel)), action, random.uniform(-1, 1, JOINTS)


def angle_between(one, other):
    return math.acos(np.clip((np.trace(one.T @ other) - 1) / 2, -1, 1))


def closeness(errors, width):
    return math.exp(-np.mean(np.square(errors)) / width**2)


def floor_contacts(model, data):
    """The body of each."""
    floor = model.geom("floor").id
    others = [first + second - floor for first, second in data.contact.geom if floor in (first, second)]
    return [model.body(model.geom_bodyid[geom]).name for geom in others]


def plain_parts(model, qpos, qvel, action, last_action):
    data, torso = placed.plain_step(model, qpos, qvel, STANDING + 2 * action), BODIES.index(TORSO)
    positions, matrices, velocities, spins = bodies_of(model, data.qpos, data.qvel)
    clip_positions, clip_matrices, clip_velocities, clip_spins = bodies_of(model, *clip_state(FRAME))
    # The clip, carried level to where the torso stands, and turned about the vertical to where it faces.
    difference = matrices[torso] @ clip_matrices[torso].T
    turn = rotation(Z, math.atan2(difference[1, 0], difference[0, 0]))
    carried = (clip_positions - clip_positions[torso]) @ turn.T + (*positions[torso, :2], clip_positions[torso, 2])
    low, high = model.jnt_range[1:].T
    margin, angles = 0.05 * (high - low), data.qpos[7:]
    terms = {
        "anchor_position": closeness(math.dist(positions[torso], clip_positions[torso]), 0.3),
        "anchor_rotation": closeness(angle_between(matrices[torso], clip_matrices[torso]), 0.4),
        "body_position": closeness(np.linalg.norm(carried - positions, axis=1), 0.3),
        "body_rotation": closeness(list(map(angle_between, turn @ clip_matrices, matrices)), 0.4),
        "body_velocity": closeness(np.linalg.norm(clip_velocities - velocities, axis=1), 1),
        "body_spin": closeness(np.linalg.norm(clip_spins - spins, axis=1), 3.14),
        "action_rate": math.dist(action, last_action) ** 2,
        "joint_limits": np.abs(angles - np.clip(angles, low + margin, high - margin)).sum(),
        "contacts": sum(body not in ENDS for body in floor_contacts(model, data)),
    }
    return {name: STEP_SECONDS * WEIGHTS[name] * value for name, value in terms.items()}


@pytest.mark.parametrize("term", [term for term in WEIGHTS if term != "contacts"])
def test_each_term_pays_its_formula_times_its_weight_against_the_frame_that_the_step_reaches(tracking, model, term):
    for situation in map(astray, range(3)):
        expected = plain_parts(model, *situation)[term]
        assert abs(expected) > 1e-4, "this state says too little of the term"
        found = placed.step_from(tracking, *situation, frame=FRAME - 1, age=0)
        assert part(found, term) == pytest.approx(expected, rel=1e-3)


def test_each_worlds_reward_is_the_sum_of_its_own_terms(model, clip_file):
    task, situations = build(clip_file, 3), [astray(n) for n in range(3)]
    found = placed.step_from(task, *map(np.array, zip(*situations, strict=True)), frame=FRAME - 1)
    expected = [sum(plain_parts(model, *situation).values()) for situation in situations]
    assert found.reward.tolist() == pytest.approx(expected, abs=1e-5)


def test_a_robot_that_has_drifted_and_turned_loses_the_anchors_terms_and_keeps_the_limbs(tracking):
    found = hold(tracking, moved(clip_state(FRAME)[0], (3, -2, 0), rotation(Z, 2)))
    shares = {name: part(found, name) / (STEP_SECONDS * weight) for name, weight in list(WEIGHTS.items())[:4]}
    expected = {"anchor_position": 0, "anchor_rotation": 0, "body_position": 1, "body_rotation": 1}
    assert shares == pytest.approx(expected, abs=1e-3)
    assert ending(found) == set()


def test_joints_well_within_their_limits_cost_nothing(tracking):
    assert part(hold(tracking, clip_state(FRAME)[0]), "joint_limits") == 0


@pytest.mark.parametrize(
    ("orientation", "angles", "height", "ends", "others"),
    [
        pytest.param(np.eye(3), STANDING, 0.75, "ankle", False, id="on-its-feet"),
        pytest.param(
            rotation(X, math.pi), joints(shoulder_pitch=-3, elbow=0.9), 0.73, "wrist", False, id="on-its-hands"
        ),
        pytest.param(rotation(Y, -math.pi / 2), STANDING, 0.05, "ankle", True, id="on-its-back"),
    ],
)
def test_each_floor_contact_costs_but_a_foots_or_a_hands(tracking, model, orientation, angles, height, ends, others):
    qpos = placed.qpos_of(height * Z, orientation, angles)
    touching = floor_contacts(model, placed.plain_step(model, qpos, AT_REST, angles))
    count = sum(body not in ENDS for body in touching)
    assert any(ends in body for body in touching if body in ENDS), touching
    assert (count > 0) == others, touching
    assert part(hold(tracking, qpos), "contacts") == pytest.approx(STEP_SECONDS * -0.1 * count)


@pytest.mark.parametrize(("height", "is_wanted"), [(0.2, False), (5, True)])
def test_a_hand_on_the_floor_costs_unless_the_clip_holds_it_low_too(model, clip_file, height, is_wanted):
    task = build(clip_file, **{"terms.hands_down.height": height})
    angles = joints(shoulder_pitch=-3, elbow=0.9)
    qpos = placed.qpos_of(0.71 * Z, rotation(X, math.pi), angles)
    count = sum(body in ENDS for body in floor_contacts(model, placed.plain_step(model, qpos, AT_REST, angles)))
    found = hold(task, qpos)
    assert count
    assert part(found, "hands_down") == pytest.approx(0 if is_wanted else STEP_SECONDS * -0.1 * count)
    assert found.metrics["task/stray_contact"].item() == 1


def height_errors(model, qpos):
    names = (TORSO, *ENDS)
    found, wanted = (bodies_of(model, pose, names=names)[0][:, 2] for pose in (qpos, clip_state(FRAME)[0]))
    return dict(zip(names, found - wanted, strict=True))


@pytest.mark.parametrize("body", [TORSO, *ENDS])
@pytest.mark.parametrize("sign", [1, -1], ids=["high", "low"])
@pytest.mark.parametrize(("error", "expected"), [(0.29, set()), (0.31, {"terminated"})], ids=["29cm", "31cm"])
def test_the_torso_a_hand_or_a_foot_alone_30_cm_off_terminates(tracking, model, body, sign, error, expected):
    # A negative pitch raises a limb. For the torso to be the furthest off, all four go the other way.
    swings = dict.fromkeys(ENDS.values(), 0.5 * sign) if body == TORSO else {ENDS[body]: -0.5 * sign}
    qpos = moved(clip_state(FRAME)[0], **swings)
    qpos[2] += sign * error - height_errors(model, qpos)[body]
    assert all(abs(other) < 0.27 for name, other in height_errors(model, qpos).items() if name != body)
    assert ending(hold(tracking, qpos)) == expected


@pytest.mark.parametrize("axis", [X, Y], ids=["sideways", "forward"])
@pytest.mark.parametrize(("error", "expected"), [(0.79, set()), (0.81, {"terminated"})], ids=["0.79", "0.81"])
def test_a_torso_whose_tilts_cosine_is_over_0_8_from_the_clips_terminates(clip_file, model, axis, error, expected):
    qpos = clip_state(FRAME)[0]
    (torso,) = bodies_of(model, qpos, names=[TORSO])[1]
    qpos = moved(qpos, turn=rotation(axis, math.acos(torso[2, 2] - error)) @ torso.T)
    assert ending(hold(build(clip_file, **{"terms.lost.height": 100}), qpos)) == expected


@pytest.mark.parametrize(("age", "expected"), [(498, set()), (499, {"truncated"})], ids=["499th", "500th"])
def test_the_step_that_completes_10_seconds_truncates_and_does_not_terminate(tracking, age, expected):
    assert ending(hold(tracking, clip_state(FRAME)[0], age=age)) == expected


@pytest.mark.parametrize(
    ("frame", "expected"), [(LAST_FRAME - 1, set()), (LAST_FRAME, {"truncated"})], ids=["last-but-one", "last"]
)
def test_the_step_that_reaches_the_clips_end_truncates_and_does_not_terminate(tracking, frame, expected):
    assert ending(hold(tracking, clip_state(frame)[0], frame)) == expected


def test_only_a_termination_counts_as_a_failure_and_in_its_own_second_of_the_clip(tracking):
    placed.set_state(tracking, failures=0)
    hold(tracking, clip_state(LAST_FRAME)[0], LAST_FRAME)
    hold(tracking, moved(clip_state(FRAME)[0], Z))
    assert placed.state_of(tracking, "failures").tolist() == [0, 1, 0]


@pytest.mark.parametrize(("delay", "age", "seen"), [(0, 5, FRAME), (1, 5, FRAME - 1), (1, 0, FRAME)])
def test_an_action_counts_from_the_clips_pose_in_the_frame_that_the_actor_saw(clip_file, delay, age, seen):
    task = placed.build(
        "g1_motion_tracking", motion_file=clip_file, accept_odd_clips=True, **{"randomize.action_delay": 1}
    )
    placed.set_state(task, frame=FRAME, age=age, delay=delay, actions=0.2)
    task.step(torch.full((1, JOINTS), 0.1))
    expected = clip_state(seen)[0][7:] + (0.2 if delay else 0.1)
    assert task.simulator._batch.ctrl[0] == pytest.approx(expected, abs=1e-5)
    assert task.spec.deployment["joint_target"].startswith("reference_joint_position")
