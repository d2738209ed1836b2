"""The built-in tasks share this bookkeeping: each environment's state, which a checkpoint holds, and random draws."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mpstrain.config.config import derive_seed
from mpstrain.env import Context, Environment


class Episodic(Environment):
    """A CUDA graph can hold the steps of such a task.

    Its state changes in place, and a reset computes values for every environment but keeps only the masked ones.
    """

    capturable = True

    def __init__(self, context: Context) -> None:
        self.num_envs, self.device, self.keep = context.num_envs, context.device, context._keep
        on_cuda = self.device.type == "cuda"
        self.state = {"age": self.zeros().long(), "clock": torch.tensor(0, device=self.device if on_cuda else "cpu")}
        self._seed = context.seed
        # On CUDA the draws come from the default generator, which the trainer seeds.
        self._random = None if on_cuda else torch.Generator(self.device).manual_seed(self._seed)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(self.num_envs, *shape, device=self.device)

    def uniform(self, *shape: int) -> Tensor:
        """Draws values in [-1, 1), of this shape for each environment."""
        return torch.empty(self.num_envs, *shape, device=self.device).uniform_(-1, 1, generator=self._random)

    def tick(self) -> None:
        """Advances the episodes' ages and the clock. Call it at the start of each step."""
        self.state["age"].add_(1)
        self.state["clock"].add_(1)
        self._reseed()

    def rewind(self) -> None:
        """Takes back all draws so far. Call it only before the first step."""
        if self._random:
            self._random.manual_seed(self._seed)

    def set_state(self, **values: Tensor) -> None:
        for name, value in values.items():
            self.state[name].copy_(value)

    def set_state_where(self, mask: Tensor, /, **values: Tensor | float) -> None:
        for name, value in values.items():
            old = self.state[name]
            old.copy_(torch.where(mask.view(-1, *[1] * (old.dim() - 1)), value, old))

    def restart(self, mask: Tensor, /, **fresh: Tensor | float) -> None:
        self.set_state_where(mask, age=0, **fresh)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.state)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.set_state(**{name: state[name] for name in self.state})
        self._reseed()

    def _reseed(self) -> None:
        if self._random:
            self._random.manual_seed(derive_seed(self._seed, "step", int(self.state["clock"])))
