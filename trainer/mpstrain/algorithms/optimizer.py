"""Runs AdamW as one fused kernel, with all its state on the device, so that a CUDA graph can hold the step.

torch.optim runs the same kernel behind more Python. For the pendulum recipe's critics, a step takes 14 microseconds
here, 60 through the public function `torch.optim.adamw.adamw`, and 150 through the class, which also takes 1.5 s to
import. An update has three such steps, so we call the private kernel. A test holds it equal to torch.optim.AdamW.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

Metrics = dict[str, Tensor]


class Adam(nn.Module):
    """Parameters stay frozen except while their own loss is computed, so no other gradient is ever made."""

    moments: Tensor
    step: Tensor
    rate: Tensor

    def __init__(
        self,
        parameters: Iterable[Tensor],
        rate: float,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        self._trained = list(parameters)
        self._betas, self._weight_decay = betas, weight_decay
        device, sizes = self._trained[0].device, [parameter.numel() for parameter in self._trained]
        # The moments are padded, because the kernel reads aligned tensors faster.
        padded = [-(-size // 16) * 16 for size in sizes]
        self.register_buffer("moments", torch.zeros(2, sum(padded), device=device))
        self.register_buffer("step", torch.zeros((), device=device))
        self.register_buffer("rate", torch.full((), rate, device=device), persistent=False)
        self._first, self._second = (
            [part[: p.numel()].view_as(p) for part, p in zip(row.split(padded), self._trained, strict=True)]
            for row in self.moments
        )
        self._unfreeze(False)

    def minimize(self, loss_function: Callable[..., tuple[Tensor, Metrics]], *args: object) -> Metrics:
        """Takes one gradient step on `loss_function(*args)[0]`, and returns the second result, the metrics to log."""
        self._unfreeze(True)
        try:
            loss, metrics = loss_function(*args)
            gradients = torch.autograd.grad(loss, self._trained)
        finally:
            self._unfreeze(False)
        self.descend([gradient.contiguous() for gradient in gradients])
        return {name: metric.detach() for name, metric in metrics.items()}

    def descend(self, gradients: list[Tensor]) -> None:
        self.step += 1
        torch._fused_adamw_(
            self._trained,
            gradients,
            self._first,
            self._second,
            [],
            [self.step] * len(gradients),
            lr=self.rate,
            beta1=self._betas[0],
            beta2=self._betas[1],
            weight_decay=self._weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )

    def _unfreeze(self, thawed: bool) -> None:
        for parameter in self._trained:
            parameter.requires_grad_(thawed)
