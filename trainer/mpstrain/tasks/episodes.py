"""The bookkeeping that the built-in tasks share: per-world state that a checkpoint holds, and random draws."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mpstrain.env import Context, Environment
from mpstrain.host.seeds import derive


class Episodic(Environment):
    """Nothing here waits for the device: resets work on every world, and keep the result where masked."""

    def __init__(self, context: Context) -> None:
        self.num_envs, self.device = context.num_envs, context.device
        self.kept = {"age": self.zeros().long()}
        self._seed = context.seed
        self._clock = 0
        self._random = torch.Generator(self.device).manual_seed(self._seed)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(self.num_envs, *shape, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        """In [-1, 1), for each world."""
        return torch.empty(self.num_envs, *shape, device=self.device).uniform_(-1, 1, generator=self._random)

    def tick(self) -> None:
        """For the start of each step."""
        self._clock += 1
        self._random.manual_seed(derive(self._seed, "step", self._clock))
        self.kept["age"] += 1

    def restart(self, mask: Tensor, **fresh: Tensor | float) -> None:
        for name, value in {"age": 0, **fresh}.items():
            old = self.kept[name]
            self.kept[name] = torch.where(mask.view(-1, *[1] * (old.dim() - 1)), value, old)

    def state_dict(self) -> dict[str, Tensor]:
        return self.kept | {"clock": torch.tensor(self._clock)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._clock = int(state["clock"])
        self.kept = {name: state[name].to(self.device) for name in self.kept}
