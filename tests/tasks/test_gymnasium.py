"""Each form of a Gymnasium environment either trains as it should, or is refused with its cause."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.run import checkpoints, layout
from tests.programs import mpstrain, summary, training
from tests.tasks.test_simple_tasks import EVERY, build

ODD = "gym:tests.tasks.odd_gyms:"


def play(name, steps=1):
    """Returns the last step, with every action at its upper bound."""
    made = build(ODD + name)
    made.reset(EVERY)
    return [made.step(torch.tensor([made.spec.action_high] * 2)) for _ in range(steps)][-1]


@pytest.mark.parametrize(
    ("name", "size"), [("LegacySeed", 2), ("ArrayReward", 2), ("History", 12), ("Double", 2), ("Goal", 7)]
)
def test_an_unusual_environment_gives_its_observation_and_its_reward(name, size):
    step = play(name)
    assert step.observation.actor.shape == (2, size)
    assert torch.allclose(step.reward, -step.observation.actor[:, -2:].norm(dim=1))
    assert step.reward[0] != step.reward[1]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("OldReset", r"from `reset`, and not \(observation, info\)"),
        ("NoSeed", "takes no seed"),
        ("OldStep", "gave 4 values from `step`"),
        ("ShortObs", r"does not fit its space Box\(-5.0, 5.0, \(2,\)"),
        ("ShortLater", "does not fit its space"),
        ("MissingKey", "does not fit its space Dict"),
        ("TwoRewards", "must be a single value"),
        ("FloatMax", r"is unbounded: number 0 is \[-3.40282e\+38"),
        ("Unbounded", r"is unbounded: number 0 is \[-inf, inf\]"),
        ("FloatImage", r"image observation of shape \(1, 64, 64\)"),
    ],
)
def test_an_environment_that_would_be_misread_is_refused(name, said):
    with pytest.raises(InputError, match=said):
        play(name, steps=3)


@pytest.mark.slow
def test_a_dictionary_and_a_locked_action_are_exported_with_their_layout_for_an_old_runtime(tmp_path):
    mpstrain(*training(tmp_path, {"training.export_onnx": True}, ODD + "LockedGoal"))
    assert summary(tmp_path)["warnings"] == []
    assert json.loads((tmp_path / "policy.json").read_text())["observation"] == [
        {"name": "goal.0", "size": 2, "shape": [1, 2]},
        {"name": "goal.1", "size": 3, "shape": [], "encoding": "one-hot"},
        {"name": "position", "size": 2, "shape": [2]},
    ]
    assert onnx.load(tmp_path / "policy.onnx").ir_version == 8
    assert b"site-packages" not in (tmp_path / "policy.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert session.run(None, {"observation": np.ones((1, 7), np.float32)})[0][0, 2] == 0.5


@pytest.mark.slow
def test_sac_scales_rewards_that_are_too_large_for_it_and_a_checkpoint_keeps_the_scale(tmp_path):
    mpstrain(*training(tmp_path, task=ODD + "HugeReward"))
    state = checkpoints.read_state(layout.checkpoints(tmp_path)[0], "sac")
    assert (state["agent/reward_limit._extra_state"] > 1e4, summary(tmp_path)["warnings"]) == (True, [])


@pytest.mark.slow
def test_the_final_evaluation_and_play_cut_an_endless_episode_alike(tmp_path):
    mpstrain(*training(tmp_path, {"training.no_play": False, "algo.num_envs": 10}, ODD + "Endless"))
    played = json.loads(mpstrain("play", tmp_path, "--episodes=1", "--json").stdout)
    assert summary(tmp_path)["evaluation"]["mean_return"] == played["mean_return"] == 10_000


@pytest.mark.slow
def test_a_dm_control_task_trains_through_shimmy_and_plays(tmp_path):
    headless = {"MUJOCO_GL": "disable"}
    mpstrain(*training(tmp_path, task="gym:shimmy:dm_control/cartpole-balance-v0"), env=headless)
    played = json.loads(mpstrain("play", tmp_path, "--episodes=1", "--json", env=headless).stdout)
    assert (summary(tmp_path)["completed_iterations"], played["mean_length"]) == (25, 1000)
    assert played["mean_return"] > 0
