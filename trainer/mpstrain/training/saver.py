"""Decides when a run saves, and writes its checkpoints so that a GPU does not have to wait for the disk."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from mpstrain.api.report import checkpoint_path
from mpstrain.config.config import Config
from mpstrain.host import resources
from mpstrain.host.files import write_atomically
from mpstrain.replay.ring import FrozenRing, Ring
from mpstrain.run import checkpoints, exports, layout, snapshot
from mpstrain.run.directory import RunDirectory
from mpstrain.training.reporter import Reporter

log = logging.getLogger(__name__)

# A run that saves by elapsed time may stand still for this fraction of its time to do so.
_TIME_SHARE = 0.01
_SPARE_MEMORY_BYTES = 2**30


@dataclass(frozen=True)
class Contents:
    """Holds all of a checkpoint but the replay."""

    header: snapshot.Header
    state: bytes
    policy: bytes
    # This is written beside the checkpoint. It is None where the one on the disk is still the highest.
    peak: snapshot.Snapshot | None


class _Abandoned(Exception):
    pass


class Saver:
    """Writes a run's checkpoints.

    With `overlaps`, a thread writes the replay while the run goes on. That suits a GPU, whose host is idle.
    """

    def __init__(
        self, config: Config, directory: RunDirectory, reporter: Reporter, ring: Ring, *, overlaps: bool
    ) -> None:
        self.stood_still_s = 0.0
        self._algo, self._keep = config.algo, config.training.keep_checkpoints
        self._directory, self._reporter, self._ring, self._overlaps = directory, reporter, ring, overlaps
        self._started = time.monotonic()
        self._next_by_the_clock = self._started + (self._algo.save_interval_s or math.inf)
        # From this time on, the last checkpoint has taken no more than its share of the run's time.
        self._paid_off_at = self._started
        self._thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._writing: futures.Future[None] | None = None
        self._frozen: FrozenRing | None = None
        self._give_up = threading.Event()
        self._bytes_beside_replay = 0

    @property
    def newest(self) -> Path:
        return layout.checkpoints(self._directory.path)[0]

    def bytes_needed(self) -> int:
        """Returns the most room that the checkpoints take, which is while one more than are kept is being written."""
        return (self._keep + 1) * (self._bytes_beside_replay + int(self._ring.steps.nbytes))

    def schedules(self, iteration: int) -> bool:
        """Returns whether to save after this iteration. Ask once for each, because the answer depends on the time."""
        if self._writing and self._writing.done():
            self.wait()
        if time.monotonic() >= max(self._next_by_the_clock, self._paid_off_at) and not self._writing:
            self._next_by_the_clock = math.inf
            return True
        return self._algo.save_interval > 0 and iteration % self._algo.save_interval == 0

    def save(self, take_contents: Callable[[], Contents]) -> None:
        """Saves a checkpoint that appears whole or not at all, so that a run which is killed resumes exactly."""
        before = self.stood_still_s
        with self._standing_still():
            contents = take_contents()
            self._join()
            if self._overlaps and resources.free_memory() > len(self._replay()) + _SPARE_MEMORY_BYTES:
                self._frozen = self._ring.freeze()
                self._writing = self._thread.submit(self._write_frozen, contents, self._frozen)
            else:
                self._write(contents, [self._replay()])
        self._paid_off_at = time.monotonic() + (self.stood_still_s - before) / _TIME_SHARE
        self._next_by_the_clock = time.monotonic() + (self._algo.save_interval_s or math.inf)

    def save_last(self, take_contents: Callable[[], Contents]) -> None:
        """Saves the networks first and the replay after them, since a stop's grace period may end at any moment.

        The ring must not change any more. Call `wait` or `conclude` afterwards.
        """
        with self._standing_still():
            contents = take_contents()
            self.abandon()
            checkpoint = self._write(contents, None)
            self._writing = self._thread.submit(self._add_replay, checkpoint)
            if not self._overlaps:
                self._join()

    def wait(self) -> None:
        """Waits until everything is on the disk. Raises MpstrainError if it could not be written."""
        with self._standing_still():
            self._join()

    def conclude(self) -> None:
        """Does what `wait` does, for a completed run.

        A run that saves by elapsed time alone waits only for its share of the time, and then gives the replay up.
        """
        if self._writing and self._algo.save_interval_s and not self._algo.save_interval:
            with self._standing_still():
                allowed = _TIME_SHARE * (time.monotonic() - self._started) - self.stood_still_s
                if futures.wait([self._writing], max(0, allowed)).not_done:
                    log.info(
                        "the last checkpoint has no replay, which this disk would take too long to write. "
                        "Training on from it refills the replay. To always keep it, set algo.save_interval."
                    )
                    self.abandon()
                    self._prune()
        self.wait()

    def abandon(self) -> None:
        """Stops the write that is under way. What has already appeared stays."""
        self._give_up.set()
        try:
            self._join()
        finally:
            self._give_up.clear()

    def note(self, header: snapshot.Header) -> None:
        self._reporter.update(last_checkpoint=checkpoint_path(header.iteration), policy_sha256=header.policy_sha256)

    @contextmanager
    def _standing_still(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.stood_still_s += time.monotonic() - started

    def _join(self) -> None:
        if self._writing:
            futures.wait([self._writing])
            writing, self._writing = self._writing, None
            held_up_s, self._frozen = self._frozen.held_up_s if self._frozen else 0, None
            self.stood_still_s += held_up_s
            self._paid_off_at += held_up_s / _TIME_SHARE
            if not isinstance(writing.exception(), _Abandoned):
                writing.result()

    def _replay(self) -> memoryview:
        return self._ring.memory(self._ring.filled)

    def _write(self, contents: Contents, replay: checkpoints.Parts | None) -> Path:
        self._bytes_beside_replay = len(contents.state) + len(contents.policy)
        path, header = self._directory.for_writing(), contents.header
        exports.set_aside(path)
        checkpoint = checkpoints.write(path, header.iteration, contents.state, contents.policy, replay, self._go_on)
        self.note(header)
        # Only an evaluation can show that an earlier policy is better.
        write_atomically(path / layout.BEST_POLICY, contents.policy)
        if contents.peak:
            snapshot.save(path, layout.PEAK_POLICY, contents.peak)
        if replay is not None:
            self._prune()
        return checkpoint

    def _write_frozen(self, contents: Contents, replay: FrozenRing) -> None:
        with closing(replay):
            self._write(contents, replay)

    def _add_replay(self, checkpoint: Path) -> None:
        checkpoints.add_replay(checkpoint, [self._replay()], self._go_on)
        self._prune()

    def _prune(self) -> None:
        checkpoints.prune(self._directory.for_writing(), self._keep)

    def _go_on(self) -> None:
        if self._give_up.is_set():
            raise _Abandoned
