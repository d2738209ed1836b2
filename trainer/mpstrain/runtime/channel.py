"""The memory that collector and learner share: chunks go one way, and the actor's weights the other."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mpstrain.host import shared_memory
from mpstrain.replay.ingress import Ingress


class Channel:
    """Each process makes its own, over the same descriptor and with its own copy of the actor."""

    def __init__(self, descriptor: int, chunk: tuple[int, int, int], policy: nn.Module) -> None:
        self._parts: Sequence[Tensor] = [tensor.view(-1) for tensor in policy.state_dict().values()]
        sizes, device = [len(part) for part in self._parts], self._parts[0].device
        ingress_bytes = Ingress.size(chunk)
        memory = shared_memory.attach(descriptor, ingress_bytes + 2 * 4 * sum(sizes))
        self.ingress = Ingress(memoryview(memory), chunk)
        # The weights after iteration k lie in slot k % 2, where chunk k + 2 reads them.
        self.weights = torch.frombuffer(memory, dtype=torch.float32, offset=ingress_bytes).view(2, -1)
        self._flat = torch.empty(sum(sizes), device=device)
        self._flat_parts = self._flat.split(sizes)
        self._pinned = torch.empty(sum(sizes), pin_memory=True) if device.type == "cuda" else None

    def publish_weights(self, iteration: int) -> None:
        """This waits for the device."""
        flat = torch.cat(list(self._parts), out=self._flat)
        self.weights[iteration % 2] = flat if self._pinned is None else self._pinned.copy_(flat)

    def load_weights(self, iteration: int) -> None:
        slot = self.weights[iteration % 2]
        if self._pinned is None:
            self._flat.copy_(slot)
        else:
            self._flat.copy_(self._pinned.copy_(slot), non_blocking=True)
        torch._foreach_copy_(list(self._parts), self._flat_parts)
