"""A point that must reach the origin: the smallest task that uses the whole interface."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mpstrain.env import Context, Environment, EnvSpec, Observation, Step


class Reach(Environment):
    spec = EnvSpec(obs_dim=2, action_low=[-1, -1], action_high=[1, 1], deployment={"control_hz": 10})
    # On a GPU its steps may be replayed as a CUDA graph: its state changes in place, and it never reads a value.
    capturable = True

    def __init__(self, context: Context, effort_cost: float = 0.0) -> None:
        """`env.effort_cost=0.1` arrives as that keyword. Any other `env.*` key is refused."""
        self.effort_cost = effort_cost
        self.position = torch.zeros(context.num_envs, 2, device=context.device)
        self.age = torch.zeros(context.num_envs, device=context.device)

    def reset(self, mask: Tensor) -> Observation:
        # Drawn for all worlds and kept where masked, so that a GPU is never waited for.
        fresh = 2 * torch.rand_like(self.position) - 1
        self.position.copy_(torch.where(mask[:, None], fresh, self.position))
        self.age.masked_fill_(mask, 0)
        return Observation(self.position)

    def step(self, action: Tensor) -> Step:
        self.position.add_(0.1 * action)
        self.age.add_(1)
        distance, effort = self.position.norm(dim=1), action.square().sum(dim=1)
        return Step(
            observation=Observation(self.position),
            reward=-distance - self.effort_cost * effort,
            terminated=distance < 0.05,
            truncated=self.age >= 50,
            metrics={"reward/distance": -distance},
        )

    # These two are optional. With them, a resumed run ends exactly as one that was never stopped.

    def state_dict(self) -> dict[str, Tensor]:
        return {"position": self.position, "age": self.age}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.position.copy_(state["position"])
        self.age.copy_(state["age"])
