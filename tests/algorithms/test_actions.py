"""What an agent makes of the task's description of its actions."""

from dataclasses import replace

import pytest
import torch

from mpstrain.algorithms.agent import make_agent
from mpstrain.config.registry import ALGORITHMS
from tests.algorithms.agents import LAYOUT, ROWS, SPEC, rows
from tests.configs import plain


def agent(algorithm, spec, **params):
    keys = {f"algo.algo_params.{name}": value for name, value in params.items()}
    return make_agent(plain("pendulum", algorithm, None, keys), spec, torch.device("cpu"))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_action_with_no_range_stays_at_zero_and_has_no_part_in_the_entropy(algorithm):
    held, free = agent(algorithm, replace(SPEC, action_low=[-1, 0], action_high=[1, 0])), agent(algorithm, SPEC)
    obs, noise = torch.randn(ROWS, 3), torch.randn(ROWS, 2)
    action, log_prob = held.policy.sample(obs, noise)
    assert torch.equal(action, free.policy.sample(obs, noise)[0] * torch.tensor([1, 0]))
    assert torch.equal(action, held.policy.explore(obs, noise))
    mean, log_std = (part[:, 0] for part in held.policy._gaussian(obs))
    raw = mean + log_std.exp() * noise[:, 0]
    expected = torch.distributions.Normal(mean, log_std.exp()).log_prob(raw) + 2 * raw.cosh().log()
    assert torch.allclose(log_prob, expected, atol=1e-3)
    assert held.target_entropy == free.target_entropy / 2


def test_smoothness_adds_the_squared_change_of_action_in_the_tasks_units_to_the_actors_loss():
    spec = replace(SPEC, action_low=[0, -3], action_high=[2, 3], last_action=(1, 4))
    plain, smooth = (agent("fastsac", spec, smoothness=weight) for weight in (0, 0.5))
    batch, noise = LAYOUT.unpack(rows(ROWS), 0.9), torch.randn(ROWS, 2)
    first, second = plain.policy.sample(batch.obs, noise)[0].T
    change = (1 + first - batch.obs[:, 1] / 4).square() + (3 * second - batch.obs[:, 2] / 4).square()
    added = smooth.actor_loss(batch, noise)[0] - plain.actor_loss(batch, noise)[0]
    assert added.item() == pytest.approx(0.5 * change.mean().item(), rel=1e-4)
