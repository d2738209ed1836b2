"""Averages a task's metrics over all steps since they were last logged, so that a rare one is not lost."""

from collections.abc import Mapping

import torch
from torch import Tensor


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
