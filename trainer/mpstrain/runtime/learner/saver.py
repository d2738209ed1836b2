"""Decides when a run saves, and writes its checkpoints so that a GPU does not have to wait for the disk."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from mpstrain.contract.config.settings import TrainConfig
from mpstrain.host import limits
from mpstrain.host.files import write_atomically
from mpstrain.replay.ring import FrozenRing, Ring
from mpstrain.results import run_files, snapshot
from mpstrain.runtime.learner import checkpoints
from mpstrain.runtime.reporter import Reporter

log = logging.getLogger(__name__)

# A run that saves by elapsed time may stand still for this fraction of its time to do so.
_TIME_SHARE = 0.01
_SPARE_MEMORY_BYTES = 2**30


@dataclass(frozen=True)
class Contents:
    """Holds all of a checkpoint but the replay."""

    header: snapshot.Header
    files: Mapping[str, bytes]
    # This is written beside the checkpoint. It is None where the one on the disk is still the best.
    best_policy: snapshot.Snapshot | None


class _Abandoned(Exception):
    pass


class Saver:
    """Writes a run's checkpoints.

    With `overlaps`, a thread writes the replay while the run goes on. That suits a GPU, whose host is idle.
    """

    def __init__(self, config: TrainConfig, path: Path, reporter: Reporter, ring: Ring, *, overlaps: bool) -> None:
        self.newest: Path | None = None
        self.stood_still_s = 0.0
        self._algo, self._keep = config.algo, config.training.keep_checkpoints
        self._path, self._reporter, self._ring, self._overlaps = path, reporter, ring, overlaps
        self._started = time.monotonic()
        self._next_by_the_clock = self._started + (self._algo.save_interval_s or math.inf)
        self._thread = futures.ThreadPoolExecutor(1, "checkpoint")
        self._writing: futures.Future[None] | None = None
        self._give_up = threading.Event()

    def schedules(self, iteration: int) -> bool:
        """Returns whether to save after this iteration. Ask once for each, because the answer depends on the time."""
        if self._writing and self._writing.done():
            self.wait()
        if time.monotonic() >= self._next_by_the_clock and not self._writing:
            self._next_by_the_clock = math.inf
            return True
        return self._algo.save_interval > 0 and iteration % self._algo.save_interval == 0

    def save(self, take_contents: Callable[[], Contents]) -> None:
        """Saves a checkpoint that appears whole or not at all, so that a run which is killed resumes exactly."""
        before = self.stood_still_s
        with self._standing_still():
            contents = take_contents()
            self._join()
            if self._overlaps and limits.free_memory() > len(self._replay()) + _SPARE_MEMORY_BYTES:
                self._writing = self._thread.submit(self._write_frozen, contents, self._ring.freeze())
            else:
                self._write(contents, [self._replay()])
        pause = max(self._algo.save_interval_s or math.inf, (self.stood_still_s - before) / _TIME_SHARE)
        self._next_by_the_clock = time.monotonic() + pause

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
                    checkpoints.prune(self._path, self._keep)
        self.wait()

    def abandon(self) -> None:
        """Stops the write that is under way. What has already appeared stays."""
        self._give_up.set()
        try:
            self._join()
        finally:
            self._give_up.clear()

    def note(self, checkpoint: Path, header: snapshot.Header) -> None:
        self.newest = checkpoint
        name = checkpoint.relative_to(self._path).as_posix()
        self._reporter.update(last_checkpoint=name, policy_sha256=header.policy_sha256)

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
            if not isinstance(writing.exception(), _Abandoned):
                writing.result()

    def _replay(self) -> memoryview:
        return self._ring.memory(self._ring.filled)

    def _write(self, contents: Contents, replay: checkpoints.Parts | None) -> Path:
        files: dict[str, checkpoints.Parts] = {name: [data] for name, data in contents.files.items()}
        if replay is not None:
            files[run_files.REPLAY] = replay
        checkpoint = checkpoints.write(self._path, contents.header.iteration, files, self._go_on)
        self.note(checkpoint, contents.header)
        if contents.best_policy:
            write_atomically(self._path / run_files.BEST_POLICY, contents.best_policy.encode())
        if replay is not None:
            checkpoints.prune(self._path, self._keep)
        return checkpoint

    def _write_frozen(self, contents: Contents, replay: FrozenRing) -> None:
        with closing(replay):
            self._write(contents, replay)

    def _add_replay(self, checkpoint: Path) -> None:
        checkpoints.add(checkpoint, run_files.REPLAY, [self._replay()], self._go_on)
        checkpoints.prune(self._path, self._keep)

    def _go_on(self) -> None:
        if self._give_up.is_set():
            raise _Abandoned
