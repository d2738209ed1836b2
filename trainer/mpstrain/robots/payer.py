"""Adds a task's reward terms up, and eases its penalties while the robot cannot yet stay up."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mpstrain.execution.episodes import Episodic
from mpstrain.robots.robot import CONTROL_HZ
from mpstrain.robots.terms import Reward
from mpstrain.robots.world import World

# Penalties grow while episodes last over the larger share of their time limit, and shrink under the smaller.
_SHORT_EPISODE, _LONG_EPISODE, _GROWTH = 0.15, 0.75, 0.001


class Payer:
    def __init__(
        self, episodes: Episodic, terms: Sequence[Reward], penalty_scale: tuple[float, float], episode_steps: int
    ) -> None:
        self._episodes, self._terms = episodes, terms
        self._penalty_scale, self._episode_steps = penalty_scale, episode_steps
        device = episodes.device
        self._weights = torch.tensor([[term.weight / CONTROL_HZ] for term in terms], device=device)
        eased = [[term.eased and term.weight < 0] for term in terms]
        self._eased = torch.tensor(eased, device=device) if any(term.eased for term in terms) else None
        if self._eased is not None:
            # At their full size, penalties would teach an untrained robot to fall early.
            episodes.state["penalty_scale"] = torch.tensor(float(penalty_scale[0]), device=device)
            episodes.state["mean_length"] = torch.tensor(0.0, device=device)

    def pay(self, world: World, ended: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the step's reward, and each term's part in it as metrics."""
        state, weights = self._episodes.state, self._weights
        if self._eased is not None:
            weights = torch.where(self._eased, weights * state["penalty_scale"], weights)
        parts = torch.stack([term.function(world, **term.parameters) for term in self._terms]) * weights
        metrics = {f"reward/{term.name}": part for term, part in zip(self._terms, parts, strict=True)}
        if self._eased is not None:
            self._advance_curriculum(ended)
            metrics["curriculum/penalty_scale"] = state["penalty_scale"]
        return parts.sum(dim=0), metrics

    def _advance_curriculum(self, ended: Tensor) -> None:
        state, steps = self._episodes.state, self._episode_steps
        # This is a running mean over about as many episodes as there are worlds.
        length = state["mean_length"] + ((state["age"] - state["mean_length"]) * ended).mean()
        direction = (length > _LONG_EPISODE * steps).float() - (length < _SHORT_EPISODE * steps).float()
        scale = (state["penalty_scale"] * (1 + _GROWTH * direction)).clamp(*self._penalty_scale)
        self._episodes.set_state(mean_length=length, penalty_scale=scale)
