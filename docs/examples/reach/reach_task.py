"""A point that must reach the origin: the smallest task that uses the whole interface."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mpstrain.env import Context, Environment, EnvSpec, Observation, Step


class Reach(Environment):
    spec = EnvSpec(obs_dim=2, action_low=[-1, -1], action_high=[1, 1], deployment={"control_hz": 10})

    def __init__(self, context: Context, effort_cost: float = 0.0) -> None:
        """`env.effort_cost=0.1` arrives as that keyword. Any other `env.*` key is refused."""
        self.effort_cost = effort_cost
        self.random = torch.Generator(context.device).manual_seed(context.seed)
        self.position = torch.zeros(context.num_envs, 2, device=context.device)
        self.age = torch.zeros(context.num_envs, device=context.device)

    def reset(self, mask: Tensor) -> Observation:
        # Drawn for all worlds and kept where masked, so that a GPU is never waited for.
        fresh = torch.empty_like(self.position).uniform_(-1, 1, generator=self.random)
        self.position = torch.where(mask[:, None], fresh, self.position)
        self.age = torch.where(mask, 0, self.age)
        return Observation(self.position)

    def step(self, action: Tensor) -> Step:
        self.position = self.position + 0.1 * action
        self.age = self.age + 1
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
        return {"position": self.position, "age": self.age, "random": self.random.get_state()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.position, self.age = state["position"].to(self.position), state["age"].to(self.age)
        self.random.set_state(state["random"])
