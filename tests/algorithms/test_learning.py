"""Each algorithm learns a choice that costs at once and pays three steps later.

A world shows a cue, -1 or 1, and its first action times the cue is its stake. That step costs a quarter of the stake,
and the fourth and last pays the whole. Rows hold single steps, so only the targets can carry the payment back: an
agent whose targets stand still sees the cost alone, and stakes less than nothing. So does one that climbs the wrong
way.
"""

import pytest
import torch

from mpstrain.api.errors import InputError
from tests.algorithms.agents import LAYOUT, updater

STEPS, COST, GAMMA = 4, 0.25, 0.9
WORLDS, BATCH_ROWS, ITERATIONS, UPDATES = 16, 64, 60, 4
SEED = 3
RESIDUAL = {"actor_width": 8, "critic_width": 16, "num_atoms": 21}
LAYERED = {"actor_layers": [16], "critic_layers": [32, 32]}
ALGORITHMS = {
    "sac": LAYERED,
    "fastsac": LAYERED | {"num_atoms": 21, "value_range": 2},
    "flashsac": RESIDUAL,
    "warpsac": RESIDUAL,
}


def observe(step, cue, stake):
    """The actor's observation and then the critics', which also says outright whether this is the first step."""
    actor = torch.stack((torch.full_like(cue, 2 * step / (STEPS - 1) - 1), cue * (step == 0), stake), dim=1)
    return torch.cat((actor, actor, torch.full((len(cue), 1), float(step == 0))), dim=1)


def play_episodes(agent, random, unit):
    """One episode in each world, as [steps, worlds, row]."""
    cue, stake = torch.tensor([-1.0, 1.0]).repeat(WORLDS // 2), torch.zeros(WORLDS)
    episodes = torch.zeros(STEPS, WORLDS, LAYOUT.width)
    for step, row in enumerate(episodes):
        row[:, LAYOUT.before] = observe(step, cue, stake)
        row[:, LAYOUT.action] = action = agent.policy.explore(row[:, :3], torch.randn(WORLDS, 2, generator=random))
        if step == 0:
            stake = cue * action[:, 0]
            row[:, LAYOUT.reward] = -COST * stake * unit
        elif step == STEPS - 1:
            row[:, LAYOUT.reward] = stake * unit
        row[:, LAYOUT.alive] = step < STEPS - 1
        row[:, LAYOUT.after] = observe(step + 1, cue, stake)
    return episodes


def learned_stakes(algorithm, seed, unit=1, **params):
    """For each cue, with no noise."""
    algo = {"seed": seed, "num_envs": WORLDS, "batch_size": BATCH_ROWS, "gamma": GAMMA, "tau": 0.2}
    algo |= {"updates_per_step": UPDATES, "max_iterations": ITERATIONS}
    made = updater(algorithm, algo=algo, learning_rate=0.01, initial_alpha=0.05, **ALGORITHMS[algorithm], **params)
    random, replay = torch.Generator().manual_seed(seed), torch.empty(0, LAYOUT.width)
    for iteration in range(ITERATIONS):
        episodes = play_episodes(made.agent, random, unit)
        made.agent.observe(episodes[..., LAYOUT.reward].numpy(), episodes[..., LAYOUT.alive].bool().numpy())
        replay = torch.cat((replay, episodes.flatten(0, 1)))
        made.train(replay[torch.randint(len(replay), (UPDATES * BATCH_ROWS,), generator=random)].detach, iteration)
    cue = torch.tensor([-1.0, 1.0])
    return (cue * made.agent.policy(observe(0, cue, torch.zeros(2))[:, :3])[:, 0]).tolist()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_it_learns_to_pay_now_for_a_reward_three_steps_later(algorithm):
    # The best stake is 1, and a new agent's is about 0.
    assert min(learned_stakes(algorithm, SEED)) > 0.5


def test_sac_learns_from_huge_rewards_as_it_does_from_usual_ones_which_it_leaves_alone():
    assert min(learned_stakes("sac", SEED, unit=1e6, scale_rewards=True)) > 0.5
    assert learned_stakes("sac", SEED, scale_rewards=True) == learned_stakes("sac", SEED)


def test_fastsac_ends_a_run_whose_returns_lie_beyond_its_atoms():
    agent, going_on = updater("fastsac", algo={"gamma": 0.9}, value_range=2).agent, torch.ones(1, 4).bool().numpy()
    agent.observe(torch.full((1, 4), 0.2).numpy(), going_on)
    agent.check({"q": 1.99})
    agent.observe(torch.full((1, 4), 0.5).numpy(), going_on)
    agent.check({"q": 1.5})
    with pytest.raises(InputError, match="RewardsTooLarge: returns are about 5"):
        agent.check({"q": 1.99})
