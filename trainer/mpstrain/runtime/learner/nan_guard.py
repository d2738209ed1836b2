"""Counts the transitions that were not finite. One environment that blows up is routine; many are a fault."""

import io
import logging
from pathlib import Path

import numpy as np

from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.reasons import Reason
from mpstrain.host.files import write_atomically
from mpstrain.replay.ingress import Rows
from mpstrain.replay.layout import DROPPED, RowLayout
from mpstrain.results import run_files
from mpstrain.runtime.run_directory import RunDirectory

log = logging.getLogger(__name__)

_MIN_WINDOW = 10_000
_DUMPED_ROWS = 64


class NanGuard:
    def __init__(self, layout: RowLayout, max_fraction: float, directory: RunDirectory) -> None:
        self.dropped = 0
        self._layout, self._max_fraction = layout, max_fraction
        self._directory = directory
        self._recent_share = 0.0

    @property
    def _dump(self) -> Path:
        return self._directory.path / run_files.NAN_DUMP

    def inspect(self, chunk: Rows) -> None:
        """Blanks the dropped rows of `chunk`, so that no sum over it is spoiled."""
        layout = self._layout
        dropped = chunk[..., layout.status] == DROPPED
        count, window = int(np.count_nonzero(dropped)), max(_MIN_WINDOW, 10 * dropped.size)
        self._recent_share += (count - self._recent_share * dropped.size) / window
        if not count:
            return
        if not self.dropped:
            self._save(chunk[dropped][:_DUMPED_ROWS], np.nonzero(dropped)[1][:_DUMPED_ROWS])
        self.dropped += count
        chunk[dropped] = 0
        chunk[dropped, layout.status] = DROPPED
        if self._recent_share > self._max_fraction:
            raise MpstrainError(
                Reason.NON_FINITE,
                f"{self._recent_share:.2%} of recent transitions were NaN or infinite, over the limit of "
                f"training.nan_guard.max_fraction={self._max_fraction:g}. The first ones are in {self._dump}.",
            )

    def _save(self, rows: Rows, env_indices: np.ndarray) -> None:
        layout, data = self._layout, io.BytesIO()
        np.savez(
            data,
            world=env_indices,
            observation=rows[:, layout.before],
            action=rows[:, layout.action],
            reward=rows[:, layout.reward],
            next_observation=rows[:, layout.after],
        )
        write_atomically(self._dump, data.getvalue())
        log.warning(
            "environment %d gave NaN or infinity, and was reset. The step is in %s.", env_indices[0], self._dump
        )
