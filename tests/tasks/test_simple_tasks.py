import gymnasium
import numpy as np
import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.env import Context, Observation
from mpstrain.tasks.checks import ResultChecks
from mpstrain.tasks.loader import build_environment
from mpstrain.tasks.own import check_factory

EVERY = torch.ones(2, dtype=torch.bool)


def build(task, options=None):
    return build_environment(
        task, options or {}, Context(num_envs=2, seed=0, device=torch.device("cpu"), simulator="torch")
    )


def test_pendulum_is_gymnasiums():
    ours, theirs = build("pendulum"), gymnasium.make("Pendulum-v1")
    ours.reset(EVERY)
    theirs.reset(seed=0)
    for action in torch.rand(200, 2, 1, generator=torch.Generator().manual_seed(0)) * 4 - 2:
        theirs.unwrapped.state = np.array([ours.state["angle"][0], ours.state["speed"][0]])
        step, (obs, reward, terminated, truncated, _) = ours.step(action), theirs.step(action[0].numpy())
        assert np.allclose([*step.observation.actor[0], step.reward[0]], [*obs, reward], atol=1e-4)
        assert (step.terminated[0], step.truncated[0]) == (terminated, truncated)
    assert truncated


def test_a_gymnasium_world_keeps_its_last_observation_until_it_is_reset():
    worlds = build("gym:Pendulum-v1", {"env.max_episode_steps": "1", "env.g": "0"})
    first = worlds.reset(EVERY).actor.clone()
    step = worlds.step(torch.zeros(2, 1))
    last = step.observation.actor.clone()
    after = worlds.reset(torch.tensor([True, False])).actor
    assert step.truncated.all()
    assert torch.equal(first[:, 2], last[:, 2]), "with no gravity the speed stays"
    assert [torch.equal(a, b) for a, b in zip(after, last, strict=True)] == [False, True]


class Camera(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    observation_space = gymnasium.spaces.Dict({"view": gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)})


gymnasium.register("Camera-v0", Camera)


@pytest.mark.parametrize(
    ("task", "options", "said"),
    [
        ("gym:CartPole-v1", {}, r"action space Discrete\(2\)"),
        ("gym:Camera-v0", {}, r"image observation of shape \(8, 8, 3\)"),
        ("gym:Pendulm-v1", {}, "Did you mean"),
        ("gym:Pendulum-v1", {"env.gg": 1}, "gg"),
        ("no_such_module:make", {}, "needs the module no_such_module"),
        ("tests.training.toy_tasks:Missing", {}, "no callable Missing"),
        ("tests.training.toy_tasks:Counter", {"env.nan_att": 1}, "Did you mean env.nan_at"),
        ("builtins:repr", {}, "must return an Environment"),
    ],
)
def test_a_task_that_cannot_be_trained_is_refused_by_name(task, options, said):
    with pytest.raises(InputError, match=said):
        build(task, options)


def echo(context, name: str, label="", **rest):
    return name, label, rest


def test_a_factorys_keys_arrive_as_values_unless_it_takes_text():
    given = {"env.name": "007", "env.label": "no", "env.gain": "3e-4", "env.arm.left": "no", "env.mesh": "a.stl"}
    found = check_factory(f"{__name__}:echo", given)(None)
    assert found == ("007", "no", {"gain": 0.0003, "arm": {"left": False}, "mesh": "a.stl"})


def test_a_result_of_the_wrong_shape_is_refused():
    with pytest.raises(InputError, match=r"gave actor as torch.float32 \(2, 4\).*\(2, 3\)"):
        ResultChecks("own:task", build("pendulum").spec, 2).observation(Observation(torch.zeros(2, 4)))
