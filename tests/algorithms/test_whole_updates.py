"""Whole updates against a plain reference: torch's own optimiser, and each algorithm's steps written out in order.

The reference borrows the networks and the two losses of a second agent, since test_losses.py holds those to the
papers. It finds every tensor by its name in `state_dict`.
"""

import copy
import math

import numpy as np
import pytest
import torch

from tests.algorithms.agents import LAYOUT, ROWS, rows, updater

ALGORITHMS = ("sac", "fastsac", "flashsac", "warpsac")
RESIDUAL = ("flashsac", "warpsac")
ACTIONS, WORLDS = 2, 3
# All large, so that a step that is missing or out of order lies far outside the tolerance.
RATE, TAU, GAMMA, FIRST_ALPHA, WEIGHT_DECAY = 0.02, 0.3, 0.9, 0.3, 0.5
# Rounding stays far below this, unless a gradient cancels to about Adam's epsilon, which magnifies it. So a new
# seed can be unlucky, and that shows as a single entry that differs.
TOLERANCE = 1e-4


# All that these tests know of an agent's inside, but for `update` and `state_dict`.


def make_updater(algorithm, algo=None, **params):
    params = {"learning_rate": RATE, "initial_alpha": FIRST_ALPHA} | params
    if algorithm == "fastsac":
        params |= {"weight_decay": WEIGHT_DECAY}
    return updater(algorithm, algo={"tau": TAU, "gamma": GAMMA, "num_envs": WORLDS} | (algo or {}), **params)


def make_agent(algorithm, **params):
    return make_updater(algorithm, **params).agent


def observe_rewards(agent, rewards, goes_on):
    agent.observe(rewards, goes_on)


def schedule(agent, share_done):
    agent.schedule(share_done)


def train(made, batch_rows, iteration):
    made.train(lambda: batch_rows, iteration)


def record_noise(made):
    """A list that gets the noise of each update from now on."""
    noises, update = [], made.agent.update

    def recording(batch, noise, with_actor):
        noises.append(noise.clone())
        return update(batch, noise, with_actor)

    made.agent.update = recording
    return noises


def critic_loss(agent, batch, noise):
    return agent.critic_loss(batch, noise[1])[0]


def actor_loss(agent, algorithm, batch, noise):
    return agent.actor_loss(batch, noise if algorithm in RESIDUAL else noise[0])[0]


def entropy_at(agent, obs, noise):
    """Of the first ROWS rows. On a copy, because this pass must not count in batch norm's running statistics."""
    return -copy.deepcopy(agent.policy).sample(obs, noise)[1][:ROWS].mean().item()


def use_batch_statistics(agent, *, actor, critics):
    agent.policy.body.training = actor
    agent.critics.training = agent.targets.training = critics


def act(agent, obs):
    return agent.policy(obs)


class Reference:
    def __init__(self, algorithm, **params):
        self.algorithm, self.params = algorithm, params
        self.networks = make_agent(algorithm, **params)
        self.tensors = self.networks.state_dict(keep_vars=True)
        parameters = dict(self.networks.named_parameters())
        self.actor, self.critics = (
            {name: parameter for name, parameter in parameters.items() if name.startswith(prefix)}
            for prefix in ("policy.", "critics.")
        )
        decay = {"betas": (0.9, 0.95), "weight_decay": WEIGHT_DECAY} if algorithm == "fastsac" else {"weight_decay": 0}
        self.actor_optimizer = torch.optim.AdamW(self.actor.values(), RATE, **decay)
        self.critic_optimizer = torch.optim.AdamW(self.critics.values(), RATE, **decay)
        self.alpha_optimizer = torch.optim.AdamW([self.tensors["log_alpha"]], RATE, weight_decay=0)
        if algorithm in RESIDUAL:
            self.target_entropy = ACTIONS * torch.distributions.Normal(0.0, 0.15).entropy().item()
        else:
            self.target_entropy = -params["entropy_ratio"] * ACTIONS
        self.scales_rewards = algorithm in RESIDUAL or params.get("scale_rewards", False)
        self.divisor, self.running_returns, self.all_returns, self.batches = 1.0, np.zeros(WORLDS), [], []

    def observe_rewards(self, rewards, goes_on):
        if self.scales_rewards:
            for reward, going in zip(rewards, goes_on, strict=True):
                self.all_returns.append(self.running_returns + reward)
                self.running_returns = np.where(going, GAMMA * self.all_returns[-1], 0)
            value_range = self.params.get("value_range", 5 if self.algorithm in RESIDUAL else 20)
            self.divisor = float(max(np.std(self.all_returns), np.abs(self.all_returns).max() / value_range))

    def schedule(self, share_done):
        last = RATE * self.params.get("final_rate_share", 0.5 if self.algorithm in RESIDUAL else 1)
        for optimizer in (self.actor_optimizer, self.critic_optimizer, self.alpha_optimizer):
            optimizer.param_groups[0]["lr"] = last + (RATE - last) * (1 + math.cos(math.pi * share_done)) / 2

    def update(self, batch, noise, with_actor):
        # The borrowed agent has seen no reward, so its own divisor is still 1.
        batch = batch._replace(reward=batch.reward / self.divisor)
        getattr(self, self.algorithm)(batch, noise, with_actor)

    def sac(self, batch, noise, with_actor):
        self.step_critics(batch, noise)
        if with_actor:
            entropy = entropy_at(self.networks, batch.obs, noise[0])
            self.step_actor(batch, noise)
            self.step_temperature(entropy)
        self.move_targets()

    def fastsac(self, batch, noise, with_actor):
        self.batches.append(batch)
        for normalizer, field in (("policy.normalizer", "obs"), ("critic_normalizer", "critic_obs")):
            seen = torch.cat([getattr(earlier, field) for earlier in self.batches])
            self.tensors[f"{normalizer}.mean"].copy_(seen.mean(dim=0))
            self.tensors[f"{normalizer}.variance"].copy_(seen.var(dim=0, correction=0))
            self.tensors[f"{normalizer}.batches"].fill_(len(self.batches))
        self.step_critics(batch, noise)
        self.step_temperature(entropy_at(self.networks, batch.next_obs, noise[1]))
        if with_actor:
            self.step_actor(batch, noise)
        self.move_targets()

    def flashsac(self, batch, noise, with_actor):
        self.residual_critics_turn(batch, noise)
        if with_actor:
            self.residual_actors_turn(batch, noise)

    def warpsac(self, batch, noise, with_actor):
        if with_actor:
            self.residual_actors_turn(batch, noise)
        self.residual_critics_turn(batch, noise)

    def residual_critics_turn(self, batch, noise):
        use_batch_statistics(self.networks, actor=False, critics=True)
        self.step_critics(batch, noise)
        if self.params.get("normalize_weights", True):
            normalize_weights(self.critics, members=1 if self.params.get("single_critic") else 2)
        self.move_targets()

    def residual_actors_turn(self, batch, noise):
        use_batch_statistics(self.networks, actor=True, critics=False)
        entropy = entropy_at(self.networks, torch.cat((batch.obs, batch.next_obs)), noise.flatten(0, 1))
        self.step_actor(batch, noise)
        use_batch_statistics(self.networks, actor=False, critics=False)
        if self.params.get("normalize_weights", True):
            normalize_weights(self.actor, members=1)
        self.step_temperature(entropy)

    def step_critics(self, batch, noise):
        descend(self.critic_optimizer, lambda: critic_loss(self.networks, batch, noise))

    def step_actor(self, batch, noise):
        descend(self.actor_optimizer, lambda: actor_loss(self.networks, self.algorithm, batch, noise))

    def step_temperature(self, entropy):
        descend(self.alpha_optimizer, lambda: self.tensors["log_alpha"].exp() * (entropy - self.target_entropy))

    def move_targets(self):
        for name, critic in self.critics.items():
            target = self.tensors[name.replace("critics.", "targets.", 1)]
            target.copy_((1 - TAU) * target + TAU * critic)

    def state(self):
        scale = {"reward_scale.divisor": torch.tensor(self.divisor)} if self.scales_rewards else {}
        return learned(self.networks) | scale


def descend(optimizer, loss):
    parameters = optimizer.param_groups[0]["params"]
    for parameter in parameters:
        parameter.requires_grad_(True)
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()
    for parameter in parameters:
        parameter.requires_grad_(False)


def normalize_weights(parameters, members):
    """Each unit's incoming weights to length 1, and each member's part of a norm layer to sqrt(its width)."""
    for name, parameter in parameters.items():
        if name.endswith(("_norm.weight", ".gain")):
            layer = [parameter] if name.endswith(".gain") else [parameter, parameters[name.replace(".weight", ".bias")]]
            for parts in zip(*(tensor.view(members, -1) for tensor in layer), strict=True):
                factor = math.sqrt(len(parts[0])) / torch.cat(parts).norm()
                for part in parts:
                    part *= factor
        elif name.endswith(".weight"):
            for unit in parameter.flatten(0, 1):
                unit /= unit.norm()


def learned(agent):
    """Without the optimisers' moments and the reward scale's sums, which show in the next update."""
    state = agent.state_dict()
    return {name: state[name].clone() for name in state if "_optimizer." not in name and "_extra_state" not in name}


def assert_same(found, expected, when):
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0, msg=lambda text: f"{when}: {text}")


def batch_and_noise(seed):
    noise = torch.randn(2, ROWS, ACTIONS, generator=torch.Generator().manual_seed(100 + seed))
    return LAYOUT.unpack(rows(ROWS, seed), GAMMA), noise


def rewards_and_goes_on(seed):
    random = np.random.default_rng(seed)
    return random.normal(1, 3, (4, WORLDS)).astype(np.float32), random.random((4, WORLDS)) < 0.7


@pytest.mark.parametrize(
    ("algorithm", "params"),
    [
        pytest.param("sac", {"entropy_ratio": 1}, id="sac"),
        pytest.param("fastsac", {"entropy_ratio": 0}, id="fastsac"),
        pytest.param("fastsac", {"entropy_ratio": 2, "scale_rewards": True}, id="fastsac-scaled-rewards"),
        pytest.param("fastsac", {"entropy_ratio": 0, "final_rate_share": 0.1}, id="fastsac-falling-rate"),
        pytest.param("flashsac", {}, id="flashsac"),
        pytest.param("flashsac", {"value_range": 1.5}, id="flashsac-narrow-atoms"),
        pytest.param("warpsac", {}, id="warpsac"),
        pytest.param("warpsac", {"normalize_weights": False}, id="warpsac-free-weights"),
        pytest.param("warpsac", {"single_critic": True}, id="warpsac-one-critic"),
    ],
)
def test_each_update_leaves_the_agent_where_the_plain_reference_is(algorithm, params):
    agent, reference = make_agent(algorithm, **params), Reference(algorithm, **params)
    turns = (True, False, True, True, False, True)
    for number, with_actor in enumerate(turns):
        share_done, (batch, noise) = number / (len(turns) - 1), batch_and_noise(number)
        observe_rewards(agent, *rewards_and_goes_on(number))
        schedule(agent, share_done)
        agent.update(batch, noise, with_actor)
        reference.observe_rewards(*rewards_and_goes_on(number))
        reference.schedule(share_done)
        reference.update(batch, noise, with_actor)
        assert_same(learned(agent), reference.state(), f"after update {number}")
        # An actor that was left in training mode would act by the statistics of these rows.
        assert_same(act(agent, batch.obs), act(reference.networks, batch.obs), f"acting after update {number}")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_iterations_give_each_update_its_own_rows_and_noise_and_keep_the_actors_turns_and_the_schedule(algorithm):
    params = {"actor_every": 3} | ({} if algorithm in RESIDUAL else {"entropy_ratio": 1})
    made = make_updater(algorithm, {"updates_per_step": 2, "max_iterations": 4}, **params)
    reference, noises = Reference(algorithm, **params), record_noise(made)
    for iteration in range(4):
        gathered = rows(2 * ROWS, seed=10 + iteration)
        train(made, gathered, iteration)
        reference.schedule(iteration / 4)
        for number, part in enumerate(gathered.split(ROWS), start=2 * iteration):
            reference.update(LAYOUT.unpack(part, GAMMA), noises[number], with_actor=number % 3 == 0)
        assert_same(learned(made.agent), reference.state(), f"after iteration {iteration}")
    draws = torch.stack(noises)
    assert len(draws.unique()) == draws.numel()
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((0, 1), abs=0.2)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_targets_start_as_the_critics_and_the_temperature_as_it_was_set(algorithm):
    state = learned(make_agent(algorithm))
    critics, targets = (
        {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
        for prefix in ("critics.", "targets.")
    )
    assert critics
    assert_same(targets, critics, "at the start")
    assert state["log_alpha"].exp().item() == pytest.approx(FIRST_ALPHA)


@pytest.mark.parametrize("algorithm", RESIDUAL)
def test_residual_networks_start_with_normalised_weights(algorithm):
    agent, reference = make_agent(algorithm), Reference(algorithm)
    normalize_weights(reference.actor, members=1)
    normalize_weights(reference.critics, members=2)
    assert_same(learned(agent), reference.state(), "at the start")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("direction", [1, -1], ids=["too-little-entropy", "too-much-entropy"])
def test_the_temperature_rises_while_entropy_is_below_its_target_and_falls_while_it_is_above(algorithm, direction):
    # Targets of 40 and -40, far beyond any new policy's entropy.
    target = {"target_sigma": math.exp(20 * direction)} if algorithm in RESIDUAL else {"entropy_ratio": -20 * direction}
    agent = make_agent(algorithm, **target)
    agent.update(*batch_and_noise(0), True)
    # Adam's first step is as long as its learning rate.
    assert learned(agent)["log_alpha"].item() == pytest.approx(math.log(FIRST_ALPHA) + direction * RATE, abs=1e-6)
