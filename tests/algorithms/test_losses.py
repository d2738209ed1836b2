"""Each loss against the paper's formula, written out row by row."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

from mpstrain.algorithms.agent import Noise
from mpstrain.algorithms.categorical import Atoms, RewardScale
from mpstrain.algorithms.networks import Normalizer, ResidualNet
from mpstrain.algorithms.optimizer import Adam
from tests.algorithms.agents import LAYOUT, ROWS, rows, updater

BATCH = LAYOUT.unpack(rows(ROWS, seed=1), 0.9)
NOISE = torch.randn(2, ROWS, 2, generator=torch.Generator().manual_seed(2))


def plain_projection(masses, offset, discount, reach):
    values = np.linspace(-reach, reach, len(masses))
    moved = np.clip(float(offset) + float(discount) * values, -reach, reach)
    shares = np.maximum(0, 1 - abs(moved[None, :] - values[:, None]) / (values[1] - values[0]))
    return shares @ np.asarray(masses)


def trained(algorithm):
    """After a few updates, so that targets differ from critics and no head is still zero."""
    made = updater(algorithm, learning_rate=0.05)
    for iteration in range(3):
        made.train(rows(seed=iteration).detach, iteration)
    return made.agent, made.agent.log_alpha.exp().item()


def joined(obs, action):
    return torch.cat((obs, action), dim=1)


@given(st.floats(-9, 9), st.sampled_from([0, 0.5, 0.97, 1]), st.integers(2, 9))
def test_the_projection_splits_each_atom_between_its_neighbours(offset, discount, count):
    masses = torch.arange(1.0, count + 1).softmax(0)
    found = Atoms(count, 4).project(masses[None], torch.tensor([offset]), torch.tensor([float(discount)]))[0]
    assert np.allclose(found, plain_projection(masses, offset, discount, 4), atol=1e-5)


def test_the_log_probability_is_that_of_a_squashed_gaussian():
    policy = trained("sac")[0].policy
    mean, spread = policy.body(BATCH.obs).double().chunk(2, dim=1)
    normal = distributions.Normal(mean, (-1.5 + 3.5 * spread.tanh()).exp())
    raw = normal.loc + normal.scale * NOISE[0]
    expected = normal.log_prob(raw) - distributions.TanhTransform().log_abs_det_jacobian(raw, raw.tanh())
    action, log_prob = policy.sample(BATCH.obs, NOISE[0])
    assert torch.allclose(action, raw.tanh().float(), atol=1e-5)
    assert torch.allclose(log_prob, expected.sum(1).float(), atol=1e-4)


def test_sac_regresses_on_the_lower_target_and_climbs_the_lower_critic():
    agent, alpha = trained("sac")
    next_action, next_log_prob = agent.policy.sample(BATCH.next_obs, NOISE[1])
    ahead = agent.targets(joined(BATCH.next_critic_obs, next_action))[..., 0]
    now = agent.critics(joined(BATCH.critic_obs, BATCH.action))[..., 0]
    targets = [BATCH.reward[i] + BATCH.discount[i] * (min(ahead[:, i]) - alpha * next_log_prob[i]) for i in range(ROWS)]
    expected = np.mean([(now[k, i] - targets[i]) ** 2 for k in (0, 1) for i in range(ROWS)])
    assert agent.critic_loss(BATCH, NOISE[1])[0].item() == pytest.approx(expected, rel=1e-4)

    action, log_prob = agent.policy.sample(BATCH.obs, NOISE[0])
    q = agent.critics(joined(BATCH.critic_obs, action))[..., 0]
    expected = np.mean([alpha * log_prob[i] - min(q[:, i]) for i in range(ROWS)])
    assert agent.actor_loss(BATCH, NOISE[0])[0].item() == pytest.approx(expected, rel=1e-4)
    assert agent.target_entropy == -2


def test_fastsac_gives_each_critic_its_own_target_and_climbs_their_mean():
    agent, alpha = trained("fastsac")
    seen, values = agent.critic_normalizer, np.linspace(-20, 20, 101)
    next_action, next_log_prob = agent.policy.sample(BATCH.next_obs, NOISE[1])
    ahead = agent.targets(joined(seen(BATCH.next_critic_obs), next_action)).softmax(-1)
    now = agent.critics(joined(seen(BATCH.critic_obs), BATCH.action)).log_softmax(-1).numpy()
    offsets = BATCH.reward - BATCH.discount * alpha * next_log_prob
    terms = [
        -plain_projection(ahead[k, i], offsets[i], BATCH.discount[i], 20) @ now[k, i]
        for k in (0, 1)
        for i in range(ROWS)
    ]
    assert agent.critic_loss(BATCH, NOISE[1])[0].item() == pytest.approx(np.mean(terms), rel=1e-4)

    action, log_prob = agent.policy.sample(BATCH.obs, NOISE[0])
    q = agent.critics(joined(seen(BATCH.critic_obs), action)).softmax(-1).numpy() @ values
    assert agent.actor_loss(BATCH, NOISE[0])[0].item() == pytest.approx(
        alpha * log_prob.mean().item() - q.mean(), rel=1e-4
    )


@pytest.mark.parametrize("algorithm", ["flashsac", "warpsac"])
def test_flashsac_takes_the_distribution_with_the_lower_mean_from_one_joint_batch(algorithm):
    agent, alpha = trained(algorithm)
    agent.reward_scale.divisor.fill_(3)
    agent.critics.training, values = True, np.linspace(-5, 5, 101)
    next_action, next_log_prob = agent.policy.sample(BATCH.next_obs, NOISE[1])
    both = torch.cat((joined(BATCH.critic_obs, BATCH.action), joined(BATCH.next_critic_obs, next_action)))
    ahead, now = (
        agent.targets(both)[:, ROWS:].softmax(-1).numpy(),
        agent.critics(both)[:, :ROWS].log_softmax(-1).numpy(),
    )
    offsets, terms = BATCH.reward / 3 - BATCH.discount * alpha * next_log_prob, []
    for i in range(ROWS):
        target = plain_projection(
            min(ahead[:, i], key=lambda masses: masses @ values), offsets[i], BATCH.discount[i], 5
        )
        terms += [-target @ now[k, i] for k in (0, 1)]
    assert agent.critic_loss(BATCH, NOISE[1])[0].item() == pytest.approx(np.mean(terms), rel=1e-4)

    agent.critics.training = False
    action, log_prob = agent.policy.sample(BATCH.obs, NOISE[0])
    q = agent.critics(joined(BATCH.critic_obs, action)).softmax(-1).numpy() @ values
    assert agent.actor_loss(BATCH, NOISE)[0].item() == pytest.approx(
        np.mean(alpha * log_prob.numpy() - q.min(0)), rel=1e-4
    )
    assert agent.target_entropy == pytest.approx(2 * distributions.Normal(0.0, 0.15).entropy().item())


def test_the_members_of_a_residual_ensemble_are_independent_and_keep_their_norms():
    net, x = ResidualNet(2, 3, 4, 1, 5).requires_grad_(False), torch.randn(6, 3)
    net.training = True
    before = net(x)
    net.embed.weight[1] += 1
    net.input_norm.bias[3:] += 1
    after = net(x)
    assert torch.equal(before[0], after[0])
    assert not torch.allclose(before[1], after[1])
    net.normalize_weights()
    assert torch.allclose(net.embed.weight.norm(dim=-1), torch.ones(2, 4))
    assert torch.cat((net.input_norm.weight[3:], net.input_norm.bias[3:])).norm().item() == pytest.approx(math.sqrt(3))


def test_our_adam_steps_as_torchs_adamw_does():
    ours = torch.nn.Linear(3, 5)
    theirs, x = copy.deepcopy(ours), torch.randn(4, 3)
    adam = Adam(ours.parameters(), 0.01, (0.9, 0.95), 0.1)
    reference = torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.95), weight_decay=0.1)
    for _ in range(5):
        adam.minimize(lambda: (ours(x).square().sum(), {}))
        reference.zero_grad()
        theirs(x).square().sum().backward()
        reference.step()
    assert all(torch.allclose(a, b, atol=1e-6) for a, b in zip(ours.parameters(), theirs.parameters(), strict=True))


def test_the_normaliser_holds_the_moments_of_all_that_it_saw():
    normalizer, data = Normalizer(2), torch.randn(5, 20, 2) * 3 + torch.arange(5.0)[:, None, None]
    for batch in data:
        normalizer.observe(batch)
    assert torch.allclose(normalizer.mean, data.flatten(0, 1).mean(0), atol=1e-5)
    assert torch.allclose(normalizer.variance, data.flatten(0, 1).var(0, correction=0), atol=1e-4)


@pytest.mark.parametrize("reach", [1, 100])
def test_rewards_are_scaled_by_the_running_returns_spread_or_size(reach):
    scale = RewardScale(1, 0.5, reach)
    scale.observe(np.array([[1], [2], [-4]], np.float32), np.array([[True], [False], [True]]))
    assert scale.divisor.item() == pytest.approx(max(np.std([1, 2.5, -4]), 4 / reach))


def test_noise_is_held_for_k_steps_with_odds_of_one_over_k_squared():
    noise, random = Noise(20_000, 1, 4), torch.Generator().manual_seed(0)
    draws = torch.stack([noise(random)[:, 0].clone() for _ in range(5)])
    odds = 1 / np.arange(1, 5) ** 2
    assert np.allclose((draws == draws[0]).sum(0).bincount()[1:] / 20_000, odds / odds.sum(), atol=0.01)
