"""Works out the returns and lengths of recent episodes from the rows of each chunk."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from mpstrain.replay.ingress import Rows
from mpstrain.replay.layout import ENDED, GOES_ON, RowLayout


class EpisodeLog:
    def __init__(self, layout: RowLayout, num_envs: int) -> None:
        self._layout = layout
        # A few environments take long to end 100 episodes, and their mean would trail far behind the policy.
        self._window = min(max(num_envs, 10), 100)
        # Both arrays hold a return and a length in every row.
        self._running = np.zeros((num_envs, 2))
        self._recent = np.zeros((0, 2))

    def add(self, chunk: Rows) -> None:
        for step in chunk:
            self._running[:, 0] += step[:, self._layout.reward]
            self._running[:, 1] += 1
            status = step[:, self._layout.status]
            if status.any():
                self._recent = np.concatenate((self._recent, self._running[status == ENDED]))[-self._window :]
                self._running[status != GOES_ON] = 0

    def means(self) -> dict[str, float]:
        if not len(self._recent):
            return {}
        mean_return, mean_length = self._recent.mean(axis=0).tolist()
        return {"episode/return": mean_return, "episode/length": mean_length}

    def state_dict(self) -> dict[str, Tensor]:
        return {"running": torch.tensor(self._running), "recent": torch.tensor(self._recent)}

    def load_state_dict(self, state: Mapping[str, Tensor], *, episodes_go_on: bool) -> None:
        self._recent = state["recent"].numpy()
        if episodes_go_on:
            self._running = state["running"].numpy().copy()
