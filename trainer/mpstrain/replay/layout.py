"""Lays a transition out as one row of floats, so that storing, gathering and uploading are each a single copy."""

from typing import NamedTuple

import torch
from torch import Tensor

from mpstrain.env import EnvSpec, Mirror, Observation, Symmetry

# These are the values of the `status` column. A dropped row was not finite: it keeps its place, and is never learned
# from.
GOES_ON, ENDED, DROPPED = 0, 1, 2


class Batch(NamedTuple):
    """A batch holds sampled rows, ready for a Bellman target: `reward + discount * value(next)`."""

    obs: Tensor
    # This is `obs` itself where the task has no privileged observation.
    critic_obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    # This is what the environment looked like after the action, before any reset.
    next_obs: Tensor
    next_critic_obs: Tensor


class RowLayout:
    """A row's columns are: obs | critic obs | action | reward | alive | status | next obs | next critic obs.

    `alive` is 0 after a termination and 1 otherwise, so a time-out alone bootstraps.
    """

    def __init__(self, spec: EnvSpec) -> None:
        self._obs_dim = spec.obs_dim
        self._privileged = spec.critic_obs_dim is not None
        seen = spec.obs_dim + (spec.critic_obs_dim or 0)
        self.before = slice(0, seen)
        self.action = slice(seen, seen + spec.action_dim)
        self.reward, self.alive, self.status = range(self.action.stop, self.action.stop + 3)
        self.after = slice(self.status + 1, self.status + 1 + seen)
        self.width = self.after.stop

    def join(self, observation: Observation) -> Tensor:
        """Returns a copy of the actor's and the critic's observations, side by side."""
        critic = (observation.critic,) if self._privileged and observation.critic is not None else ()
        return torch.cat((observation.actor, *critic), dim=-1)

    def unpack(self, rows: Tensor, gamma: float) -> Batch:
        return Batch(
            *self._split(rows[:, self.before]),
            rows[:, self.action],
            rows[:, self.reward],
            rows[:, self.alive] * gamma,
            *self._split(rows[:, self.after]),
        )

    def mirror(self, symmetry: Symmetry) -> Mirror:
        """Returns the mirror of a whole row."""
        seen = [symmetry.obs, *([symmetry.critic_obs] if self._privileged and symmetry.critic_obs else [])]
        return Mirror.join([*seen, symmetry.action, Mirror(range(3), [1] * 3), *seen])

    def _split(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        return (seen[:, : self._obs_dim], seen[:, self._obs_dim :]) if self._privileged else (seen, seen)
