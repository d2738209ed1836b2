"""One attempt at a run, from its request to its summary. Nothing here imports torch before the probe."""

import contextlib
import faulthandler
import logging
import os
import time
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.config.settings import TrainConfig, TrainRequest
from mpstrain.contract.report.errors import MpstrainError, ProbeRefused
from mpstrain.contract.report.evidence import ProcessSharing
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import WallClock
from mpstrain.host import shared_memory
from mpstrain.host.files import write_atomically
from mpstrain.host.worker import Worker
from mpstrain.results import run_files
from mpstrain.runtime import run_directory
from mpstrain.runtime.collector_link import CollectorLink, named_failures
from mpstrain.runtime.outcome import Outcome
from mpstrain.runtime.processes import START_UP_S, Processes, share_threads, start_processes
from mpstrain.runtime.reporter import Reporter
from mpstrain.runtime.signals import Interrupted, StopRequest
from mpstrain.runtime.watchdog import Watchdog
from mpstrain.tasks.options import built_in_options

if TYPE_CHECKING:
    from mpstrain.runtime.learner import Learner
    from mpstrain.runtime.loop import Loop
    from mpstrain.runtime.saver import Saver

log = logging.getLogger(__name__)

_LEAVE_S = 10.0


def train(request: TrainRequest, reporter: Reporter, stop: StopRequest) -> int:
    """Returns the exit code. Raises MpstrainError if the run is refused before it has a directory."""
    config = request.config()
    built_in_options(config.task, config.env)
    if config.training.logger == "wandb" and not find_spec("wandb"):
        raise invalid("training.logger=wandb needs the package wandb. Install the wandb extra.")
    with run_directory.claimed(config) as path:
        log.info("run directory: %s", path)
        return _Session(request, config, path, reporter, stop).run()


class _Session:
    def __init__(
        self, request: TrainRequest, config: TrainConfig, path: Path, reporter: Reporter, stop: StopRequest
    ) -> None:
        self._request, self._config, self._path = request, config, path
        self._reporter, self._stop = reporter, stop
        self._outcome = Outcome(path, reporter, ProcessSharing(configured=config.training.cuda_process_sharing))
        self._descriptor = shared_memory.create()
        self._cleanups = contextlib.ExitStack()
        self._processes: Processes | None = None
        self._link: CollectorLink | None = None
        self._learner: Learner | None = None
        self._loop: Loop | None = None
        self._saver: Saver | None = None
        self._started = time.monotonic()
        # When the first iteration began, and how many steps earlier attempts had done.
        self._began, self._earlier_steps = self._started, 0

    def run(self) -> int:
        outcome = self._outcome
        try:
            with named_failures():
                self._processes = start_processes(self._config, self._spawn)
            self._train(self._processes)
        except Interrupted:
            outcome.signal = self._stop.signal
        except MpstrainError as error:
            outcome.error = error
        except OSError as error:
            outcome.error = MpstrainError(Reason.STORAGE_FAILED, f"{error}. Check the room and rights there.")
        except Exception:
            outcome.error = MpstrainError(Reason.LEARNER_FAILED, f"the learner raised.\n{traceback.format_exc()}")
        self._stop.deferred = True
        if isinstance(outcome.error, ProbeRefused):
            outcome.evidence = outcome.error.evidence
        self._blame_mps()
        self._cleanups.close()
        return self._conclude()

    def _spawn(self) -> Worker:
        worker = Worker(pass_fds=(self._descriptor,))
        self._on_exit(lambda: self._end_collector(worker))
        return worker

    def _train(self, processes: Processes) -> None:
        watch, route, outcome = processes.watch, processes.route, self._outcome
        outcome.evidence = processes.evidence
        self._reporter.update(state="running", cuda_process_sharing=processes.evidence)
        if watch:
            log.info("MPS is in effect: %s", processes.evidence.remarks())
            watch.start()
            self._on_exit(watch.stop)
        watchdog = Watchdog(watch, self._abandon)
        self._on_exit(watchdog.stop)

        run = run_directory.settle(self._request, self._path, route.simulator, gpu="cuda" in route.learner_device)
        config = run.config()
        link = self._link = CollectorLink(processes.collector)
        link.submit("start", config, route, share_threads(config)[1], self._descriptor)
        import torch

        from mpstrain.runtime.learner import Learner
        from mpstrain.runtime.loop import Loop
        from mpstrain.runtime.monitor import Monitor
        from mpstrain.runtime.saver import Saver

        device = torch.device(route.learner_device)
        learner = Learner(run, link.result(), device, self._descriptor, self._path)
        self._on_exit(learner.pipeline.close)
        run = learner.run
        saver = Saver(config, self._path, self._reporter, learner.pipeline.ring, overlaps=device.type == "cuda")
        self._on_exit(lambda: saver.abandon() if outcome.signal else saver.wait())
        loop = Loop(self._path, learner, link, saver)
        loop.restore()
        write_atomically(self._path / run_files.CONFIG, run.model_dump_json(indent=2).encode())
        log.info("%s on %s (%s), learner on %s", run.algorithm, run.task, run.simulator, route.learner_device)
        outcome.execution = loop.prepare()
        self._learner, self._loop, self._saver = learner, loop, saver
        self._began, self._earlier_steps, begun = time.monotonic(), learner.env_steps, learner.iteration

        def on_iteration() -> None:
            self._stop.deferred = True
            # A task may set itself up in its first steps.
            link.timeout = config.training.stall_timeout_s if learner.iteration > begun + 1 else START_UP_S
            watchdog.allow(link.timeout)

        with contextlib.closing(Monitor(run, self._path, begun, self._reporter)) as monitor:
            loop.run(monitor, lambda: self._stop.signal or (watch and watch.lost), on_iteration)
        if watch and watch.verify():
            raise _mps_lost(watch.lost)
        self._stop.deferred = False
        if self._stop.signal:
            saver.wait()
            raise Interrupted
        watchdog.stop()
        self._finish(link, saver.newest)
        saver.conclude()

    def _finish(self, link: CollectorLink, checkpoint: Path | None) -> None:
        """In the collector's process, and after the checkpoint: not even a crash there costs the training."""

        def attempt(command: str, method: str, *args: object) -> Any:
            try:
                return link.call(method, checkpoint, *args) if link.idle else None
            except MpstrainError as error:
                log.warning("the policy is saved, but `mpstrain %s` failed on it. %s", command, error)
                return None

        link.timeout = START_UP_S
        if not self._config.training.no_play:
            self._outcome.evaluation = attempt("play", "evaluate")
        if self._config.training.export_onnx:
            attempt("export", "export", self._path / run_files.ONNX)
        self._link = link if link.idle else None

    def _end_collector(self, worker: Worker) -> None:
        """The collector leaves the GPU first, with nothing in flight, while the learner is idle."""
        watch = self._processes and self._processes.watch
        if self._link:
            self._link.timeout = _LEAVE_S
            self._link.submit("close")
        try:
            if self._link and not self._outcome.error and not self._outcome.signal:
                self._link.result()
        finally:
            patience = _LEAVE_S if self._learner else 0.1
            left = worker.close(patience, watch.evict if watch else None)
        if not left and self._learner:
            raise TimeoutError(f"the collector did not leave in {patience:g} s, and was killed")

    def _on_exit(self, cleanup: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                cleanup()
            except Exception as error:
                self._outcome.cleanup_errors.append(f"{type(error).__name__}: {error}")

        self._cleanups.callback(attempt)

    def _blame_mps(self) -> None:
        """A lost server shows first as a CUDA error, a dead collector or a stall."""
        watch = self._processes and self._processes.watch
        if self._outcome.error and watch and watch.verify():
            self._outcome.error = _mps_lost(watch.lost)

    def _conclude(self) -> int:
        outcome, learner, loop = self._outcome, self._learner, self._loop
        if learner and loop and self._saver:
            seconds = time.monotonic() - self._started
            outcome.ingress = learner.channel.ingress.evidence(learner.pipeline.name, closed=True)
            outcome.facts = {
                "completed_iterations": learner.iteration,
                "total_env_steps": learner.env_steps,
                "final_mean_reward": loop.mean_return,
                "resumed_from_iteration": loop.resumed_from,
                "replay_refilled": learner.refilled,
                "dropped_transitions": learner.guard.dropped,
                "contact_overflows": loop.contact_overflows,
                "wall_clock": WallClock(
                    seconds=round(seconds, 3),
                    start_up_seconds=round(self._began - self._started, 3),
                    checkpoint_seconds=round(self._saver.stood_still_s, 3),
                    steps_per_second=round((learner.env_steps - self._earlier_steps) / seconds, 1),
                ),
            }
        return outcome.publish()

    def _abandon(self, error: MpstrainError) -> None:
        """On the watchdog's thread. The collector ends when it sees that we have."""
        faulthandler.dump_traceback()
        self._outcome.error = error
        self._blame_mps()
        os._exit(self._conclude())


def _mps_lost(how: str | None) -> MpstrainError:
    return MpstrainError(
        Reason.MPS_LOST,
        f"{how} during training. Once MPS is back, run again to resume from the last checkpoint.",
    )
