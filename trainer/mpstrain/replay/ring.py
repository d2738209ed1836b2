"""The learner's own store of recent steps, in host memory. Whatever a device holds is a copy of it."""

import numpy as np

from mpstrain.replay.ingress import Rows
from mpstrain.replay.layout import DROPPED, ENDED, RowLayout


class Ring:
    """Vector step `t` lies at `steps[t % capacity]`, one row a world."""

    def __init__(self, layout: RowLayout, capacity: int, num_envs: int) -> None:
        self.layout = layout
        self.capacity = capacity
        self.num_envs = num_envs
        # numpy asks for huge pages, which speed up a random gather; torch does not.
        self.steps: Rows = np.zeros((capacity, num_envs, layout.width), np.float32)
        self.rows = self.steps.reshape(-1, layout.width)
        self.written = 0
        self.ever_dropped = False

    @property
    def filled(self) -> int:
        return min(self.written, self.capacity)

    def append(self, chunk: Rows) -> None:
        for step in chunk:
            self.steps[self.written % self.capacity] = step
            self.written += 1
        self._note_dropped(chunk)

    def memory(self, steps: int) -> memoryview:
        """The bytes of the first `steps` places, for a checkpoint to write or fill without a copy."""
        return self.steps[:steps].reshape(-1).view(np.uint8).data

    def restored(self, written: int) -> None:
        self.written = written
        self._note_dropped(self.steps[: self.filled])

    def cut_episodes(self) -> None:
        """Keeps n-step returns from running on into episodes that were restarted."""
        fate = self.steps[(self.written - 1) % self.capacity, :, self.layout.fate]
        np.maximum(fate, ENDED, out=fate)

    def _note_dropped(self, steps: Rows) -> None:
        self.ever_dropped = self.ever_dropped or bool((steps[..., self.layout.fate] == DROPPED).any())
