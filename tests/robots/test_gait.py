"""The gait's figures, on a made-up walk of two balls whose true figures are known."""

import math

import mujoco
import numpy as np
import pytest

from mpstrain.results.deploy import gait

RADIUS = 0.02
BALLS = "".join(f'<body name="{name}"><freejoint/><geom size="{RADIUS}"/></body>' for name in ("left", "right", "knee"))
MODEL = mujoco.MjModel.from_xml_string(
    f'<mujoco><worldbody><geom type="plane" size="0 0 1"/>{BALLS}</worldbody></mujoco>'
)
FACTS = {"foot_bodies": ["left", "right"], "foot_offsets": [[0, 0, 0]] * 2, "control_hz": 50, "gait_hz": 1}
FACTS["joint_names"] = range(29)
FORWARD = np.array([0.5, 0, 0])


def walk(slip=0.05, lifts=(0.06, 0.05), hz=1, swing_s=0.4, shake=0.0, stride=0.3, knee=1.0, facts=FACTS):
    """Each foot swings once a cycle. The targets are a sine at 1 Hz, with one at 20 Hz on top."""
    data, recorder, places = mujoco.MjData(MODEL), gait.GaitRecorder(MODEL, facts), np.zeros(2)
    for count in range(4 * gait.SAMPLE_HZ):
        time = count / gait.SAMPLE_HZ
        for foot, lift in enumerate(lifts):
            swing = ((time * hz + foot / 2) % 1) / hz / swing_s
            height = lift * math.sin(math.pi * swing) if swing < 1 else 0
            places[foot] += (1 if height > 1e-6 else slip) / gait.SAMPLE_HZ
            data.qpos[7 * foot : 7 * foot + 3] = places[foot], foot, RADIUS + height - 1e-6
        data.qpos[14:17] = 0, 5, knee
        mujoco.mj_forward(MODEL, data)
        sent = count // 2 / 50
        recorder.add(data, np.full(3, stride * math.sin(math.tau * sent) + shake * math.sin(math.tau * 20 * sent)))
    return recorder.gait()


def test_each_figure_is_that_of_the_walk():
    found = walk(shake=0.03)
    change = math.hypot(0.3 * math.sin(math.pi / 50), 0.03 * math.sin(math.pi * 20 / 50)) * math.sqrt(2)
    assert found == pytest.approx(
        gait.Gait(0.78, 0.05, change, 0.03**2 / (0.3**2 + 0.03**2), swings_per_s=2, clearance=0.05, stray_contact=0),
        rel=0.01,
    )
    assert gait.gait_misses(found, FORWARD, FACTS) == []


@pytest.mark.parametrize(
    ("fault", "missed"),
    [
        ({"slip": 0.13}, ["slip"]),
        ({"stride": 1.1}, ["target_change"]),
        ({"shake": 0.06}, ["jitter"]),
        ({"hz": 2, "swing_s": 0.2}, ["swings_per_s"]),
        ({"lifts": (0.06, 0.035)}, ["clearance"]),
        ({"lifts": (0.06, 0.004)}, ["swings_per_s", "clearance"]),
        ({"swing_s": 0.05}, ["swings_per_s", "clearance"]),
        ({"knee": 0.01}, ["stray_contact"]),
        ({"facts": {name: fact for name, fact in FACTS.items() if name != "foot_offsets"}}, ["slip"]),
    ],
)
def test_each_fault_misses_the_bar_by_its_own_name(fault, missed):
    assert gait.gait_misses(walk(**fault), FORWARD, FACTS) == missed


def test_twelve_joints_may_change_their_targets_by_the_sum_of_squares_that_29_may():
    twelve = FACTS | {"joint_names": range(12)}
    assert [gait.gait_misses(walk(stride=stride), FORWARD, twelve) for stride in (1.5, 1.65)] == [
        [],
        ["target_change"],
    ]


def test_a_robot_must_stand_at_zero_must_step_otherwise_and_may_shuffle_when_it_is_slow():
    still = walk(slip=0, lifts=(0, 0), stride=0)
    assert gait.gait_misses(still, np.zeros(3), FACTS) == []
    assert gait.gait_misses(still, FORWARD / 2, FACTS) == ["swings_per_s"]
    assert gait.gait_misses(walk(), np.zeros(3), FACTS) == ["stepping"]
    assert gait.gait_misses(walk(lifts=(0.01, 0.01)), FORWARD / 2, FACTS) == []
