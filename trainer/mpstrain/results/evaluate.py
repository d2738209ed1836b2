"""Plays a policy without exploration noise, and averages a task's metrics so that a rare one is not lost."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mpstrain.algorithms.agent import Policy
from mpstrain.api.errors import MpstrainError, Reason, check_contacts
from mpstrain.api.report import CONTACT_OVERFLOWS, MAX_EPISODE_STEPS, MEASURE_PREFIX, Evaluation
from mpstrain.env import Environment, EnvSpec


class MetricWindow:
    def __init__(self) -> None:
        # Each holds the sum and the count of a metric's values that are not NaN, on the metric's own device. They
        # change in place, so that a CUDA graph can add to them.
        self._totals: dict[str, Tensor] = {}

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        for name, given in metrics.items():
            values = torch.as_tensor(given).float()
            total = torch.stack((values.nansum(), (~values.isnan()).sum()))
            if name in self._totals:
                self._totals[name].add_(total.to(self._totals[name]))
            else:
                self._totals[name] = total

    def take_means(self) -> dict[str, float]:
        totals = {name: total.tolist() for name, total in self._totals.items()}
        self.clear()
        return {name: total / count for name, (total, count) in totals.items() if count}

    def clear(self) -> None:
        for total in self._totals.values():
            total.zero_()


class Played(NamedTuple):
    evaluation: Evaluation
    # These are the means of the task's own measures.
    measures: dict[str, float]
    # This is None if a measure that the task is scored by had no value.
    score: float | None


def score_of(spec: EnvSpec, mean_return: float | None, measures: Mapping[str, float]) -> float | None:
    """Returns the number by which a policy is better, or None while a part of it is not known."""
    if not spec.score:
        return mean_return
    if not spec.score.keys() <= measures.keys():
        return None
    return sum(weight * measures[name] for name, weight in spec.score.items())


class ActionScale(nn.Module):
    """Maps actions from [-1, 1] to the environment's own range."""

    low: Tensor
    high: Tensor

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        self.register_buffer("low", torch.tensor(spec.action_low, dtype=torch.float32))
        self.register_buffer("high", torch.tensor(spec.action_high, dtype=torch.float32))

    def forward(self, action: Tensor) -> Tensor:
        return torch.lerp(self.low, self.high, (action + 1) / 2)


class LoadedPolicy(nn.Module):
    """Maps raw observations to actions in the environment's own range."""

    def __init__(self, policy: Policy, spec: EnvSpec) -> None:
        super().__init__()
        self.spec = spec
        self._layers = nn.Sequential(policy, ActionScale(spec))

    def forward(self, observation: Tensor) -> Tensor:
        action: Tensor = self._layers(observation)
        return action


@torch.no_grad()
def evaluate(
    environment: Environment,
    act: Callable[[Tensor], Tensor],
    every_env: Tensor,
    episodes: int,
    max_steps: int | None = None,
    on_step: Callable[[], None] | None = None,
) -> Played:
    """Plays `episodes` episodes, and returns their statistics.

    `every_env` is an all-true mask. `on_step` is called while the first environment's episode lasts.

    Each environment plays one episode a round. Taking episodes as they end would favour the short ones.
    """
    rounds, measures = [], MetricWindow()
    longest = environment.begin_evaluation() or MAX_EPISODE_STEPS
    for played in range(0, episodes, len(every_env)):
        obs = environment.reset(every_env).actor.to(every_env.device, torch.float32)
        playing = torch.arange(len(every_env), device=every_env.device) < episodes - played
        totals = torch.zeros(2, len(every_env), device=every_env.device)
        for _ in range(max_steps or longest):
            if on_step and playing[0]:
                on_step()
            step = environment.step(act(obs))
            totals[0] += torch.where(playing, step.reward.to(totals), 0)
            totals[1] += playing
            measures.add(_measures(step.metrics, playing))
            ended = (step.terminated | step.truncated).to(every_env.device)
            playing &= ~ended
            if not playing.any():
                break
            obs = step.observation.actor.to(obs, copy=True)
            if ended.any():
                obs = torch.where(ended[:, None], environment.reset(ended).actor.to(obs), obs)
        check_contacts(step.metrics.get(CONTACT_OVERFLOWS))
        rounds.append(totals.numpy(force=True))
    returns, lengths = np.concatenate(rounds, axis=1)[:, :episodes]
    if not np.isfinite(returns).all():
        raise MpstrainError(Reason.NON_FINITE, "an episode's return is not finite. Look for NaN in the task.")
    evaluation = Evaluation(
        episodes=episodes,
        mean_return=float(returns.mean()),
        std_return=float(returns.std()),
        mean_length=float(lengths.mean()),
    )
    means = {name: mean for name, mean in measures.take_means().items() if math.isfinite(mean)}
    return Played(evaluation, means, score_of(environment.spec, evaluation.mean_return, means))


def _measures(metrics: Mapping[str, Tensor], playing: Tensor) -> dict[str, Tensor]:
    """Leaves out the environments whose episode is over, where a measure has a value for each."""
    found = {}
    for name, given in metrics.items():
        if name.startswith(MEASURE_PREFIX):
            values = torch.as_tensor(given).float().to(playing.device)
            found[name.removeprefix(MEASURE_PREFIX)] = values[playing] if values.shape == playing.shape else values
    return found
