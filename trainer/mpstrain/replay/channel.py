"""The collector and the learner share this memory: chunks go one way, and the actor's weights the other."""

import numpy as np
import torch
from torch import nn

from mpstrain.cuda.device import pin
from mpstrain.host import shared_memory
from mpstrain.replay.ingress import Ingress


class Channel:
    """Each process makes its own channel, over the same descriptor and with its own copy of the actor."""

    def __init__(self, descriptor: int, chunk: tuple[int, int, int], policy: nn.Module) -> None:
        self._parts = [tensor.view(-1) for tensor in policy.state_dict().values()]
        sizes, device = [len(part) for part in self._parts], self._parts[0].device
        ingress_bytes = Ingress.size(chunk)
        memory = shared_memory.attach(descriptor, ingress_bytes + 2 * 4 * sum(sizes))
        self._memory = np.frombuffer(memory, np.uint8)
        pin(self._memory, device)
        self.ingress = Ingress(memoryview(memory), chunk)
        # The weights after iteration k lie in slot k % 2, where chunk k + 2 reads them.
        self.weights = torch.frombuffer(memory, dtype=torch.float32, offset=ingress_bytes).view(2, -1)
        self._flat = torch.empty(sum(sizes), device=device)
        self._flat_parts = self._flat.split(sizes)

    def publish_weights(self, iteration: int) -> None:
        """Copies the actor's weights into the iteration's slot. This waits for the device."""
        self.weights[iteration % 2].copy_(torch.cat(self._parts, out=self._flat))

    def load_weights(self, iteration: int) -> None:
        """Copies the iteration's weights into the actor, without waiting for the device.

        The slot stays as it is until the chunk that uses it has been published.
        """
        self._flat.copy_(self.weights[iteration % 2], non_blocking=True)
        torch._foreach_copy_(self._parts, self._flat_parts)
