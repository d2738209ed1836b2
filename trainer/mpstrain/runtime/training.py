"""Makes a learner and a collector ready to train, by building, restoring and compiling them."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mpstrain.contract.report.errors import InputError, MpstrainError
from mpstrain.contract.report.evidence import NOT_CAPTURABLE, Execution
from mpstrain.contract.report.reasons import Reason
from mpstrain.execution import compiler
from mpstrain.host.budget import Admission
from mpstrain.replay import memory
from mpstrain.results import run_files, snapshot
from mpstrain.results.run_files import RunConfig
from mpstrain.runtime import loop
from mpstrain.runtime.collector.client import CollectorClient
from mpstrain.runtime.collector.server import Collector
from mpstrain.runtime.learner import checkpoints
from mpstrain.runtime.learner.learner import BestPolicy, Learner
from mpstrain.runtime.learner.saver import Saver
from mpstrain.runtime.monitor import Monitor
from mpstrain.runtime.outcome import Measurements, Outcome
from mpstrain.runtime.processes import START_UP_S, Processes, share_threads
from mpstrain.runtime.tracker import Tracker

log = logging.getLogger(__name__)

# A collector that has work in flight gets this long to finish it and leave the GPU.
_LEAVE_S = 10.0


@dataclass(frozen=True)
class _StartingPoint:
    resumed_from: int | None = None
    mean_return: float | None = None
    best: BestPolicy = field(default_factory=BestPolicy)


class Training:
    """The constructor is a run's start-up. It registers with the outcome whatever must be undone at the end."""

    def __init__(
        self, run_config: RunConfig, processes: Processes, descriptor: int, outcome: Outcome, admit: Admission | None
    ) -> None:
        self._config, self._processes, self._outcome = run_config.config(), processes, outcome
        directory, device = outcome.directory, torch.device(processes.route.learner_device)
        memory.refuse_what_no_task_could_fit(self._config)
        checkpoints.check_writable(directory.path)
        self._collector = CollectorClient(processes.collector)
        building = self._collector.start(self._config, processes.route, share_threads(self._config)[1], descriptor)
        if device.type == "cuda" and self._config.algo.algo_params.use_compile is not False:
            # The learner would otherwise be idle while the task is built.
            compiler.preload()
        spec = building.result()
        for warning in self._collector.submit(Collector.try_a_restore).result():
            log.warning("%s", warning)
        if admit:
            # The pack measures what is free on the GPU, so the simulator must hold all that it will need.
            self._collector.submit(Collector.rehearse).result()
        learner = self._learner = Learner(run_config, spec, device, descriptor, directory, admit)
        outcome.on_exit(learner.pipeline.close)
        self._saver = Saver(
            self._config, directory, outcome.reporter, learner.pipeline.ring, overlaps=device.type == "cuda"
        )
        outcome.checkpoint_bytes = self._saver.bytes_needed
        self._start = self._restore()
        directory.record(learner.run_config)
        log.info("%s on %s (%s), learner on %s", run_config.algorithm, run_config.task, run_config.simulator, device)
        outcome.execution = self._compile()
        outcome.on_exit(self._close_collector)
        outcome.on_exit(lambda: self._saver.abandon() if outcome.signal else self._saver.wait())

    def train(self, should_stop: Callable[[], bool], allow: Callable[[float], None]) -> None:
        """Runs the iterations. In each, `allow` is told how many seconds the next may take."""
        learner, outcome = self._learner, self._outcome
        first, earlier_steps, began = learner.iteration, learner.env_steps, time.monotonic()

        def go_on_or_stop() -> bool:
            # A task may set itself up in its first steps.
            settled = learner.iteration > first + 1
            self._collector.timeout = self._config.training.stall_timeout_s if settled else START_UP_S
            allow(self._collector.timeout)
            return should_stop()

        outcome.reporter.update(first_iteration=first)
        with contextlib.closing(Monitor(learner.run_config, outcome.directory, first, outcome.reporter)) as monitor:
            tracker = Tracker(learner, monitor, self._start.mean_return, self._start.best)
            outcome.measure = lambda: Measurements(
                completed_iterations=learner.iteration,
                total_env_steps=learner.env_steps,
                final_mean_reward=tracker.mean_return,
                resumed_from_iteration=self._start.resumed_from,
                replay_refilled=learner.refilled,
                dropped_transitions=learner.guard.dropped,
                contact_overflows=tracker.contact_overflows,
                ingress=learner.ingress(closed=True),
                wall_clock=outcome.wall_clock(began, self._saver.stood_still_s, learner.env_steps - earlier_steps),
            )
            tracker.report()
            if first < learner.last_iteration:
                loop.run(learner, self._collector, self._saver, tracker, go_on_or_stop)
                tracker.report()

    def wait_for_checkpoint(self) -> None:
        self._saver.wait()

    def finish(self) -> None:
        """Evaluates and exports in the collector's process, once the policy is saved. A crash there costs nothing."""
        collector, saver, training = self._collector, self._saver, self._config.training
        collector.timeout = START_UP_S
        if not training.no_play:
            with _only_a_warning("play"):
                played = collector.submit(Collector.evaluate, saver.newest).result()
                self._outcome.evaluation, self._outcome.task_measures = played
        if training.export_onnx and collector.idle:
            with _only_a_warning("export"):
                collector.submit(Collector.export, saver.newest, self._outcome.directory.path / run_files.ONNX).result()
        saver.conclude()

    def _restore(self) -> _StartingPoint:
        """Goes on from the run's own newest checkpoint, or else from `training.init_from`."""
        training, directory = self._config.training, self._outcome.directory.path
        if own := checkpoints.resume_point(directory):
            header = self._resume(own, is_own=True)
            self._saver.note(own, header)
            return _StartingPoint(header.iteration, header.mean_return, BestPolicy.stored_in(directory))
        if not training.init_from:
            return _StartingPoint()
        source = checkpoints.starting_point(
            Path(training.init_from).expanduser(), weights_only=training.init_weights_only
        )
        if training.init_weights_only:
            log.info("starting from the weights of %s", source)
            self._learner.take_weights(source)
            return _StartingPoint()
        header = self._resume(source, is_own=False)
        return _StartingPoint(header.iteration, header.mean_return)

    def _resume(self, checkpoint: Path, *, is_own: bool) -> snapshot.Header:
        learner = self._learner
        log.info("resuming from %s", checkpoint)
        header, collector_state = learner.restore(checkpoint)
        if not is_own and header.iteration == learner.last_iteration:
            raise InputError(Reason.CONFIG_MISMATCH, f"{checkpoint} is at algo.max_iterations already. Raise that.")
        same_task = is_own or header.run.same_task(learner.run_config)
        if not self._collector.submit(Collector.restore, collector_state, same_task).result():
            learner.pipeline.ring.cut_episodes()
        return header

    def _compile(self) -> Execution:
        """Both processes compile and capture their work, at the same time."""
        learner = self._learner
        if learner.iteration == learner.last_iteration:
            return learner.updater.execution()
        collector = self._collector.submit(Collector.prepare)
        learner.pipeline.pin()
        learner.updater.prepare(learner.pipeline.gathers)
        steps = collector.result()
        execution = learner.updater.execution().model_copy(update={"collector": steps})
        for part, how in (("updates", execution), ("task", steps.task)):
            if how.fallback:
                # Most users' tasks make no claim to be capturable, and for them nothing has gone wrong.
                level = logging.INFO if how.fallback == NOT_CAPTURABLE else logging.WARNING
                log.log(level, "the %s will run %s, which is slower. %s", part, how.remarks(), how.fallback)
        return execution

    def _close_collector(self) -> None:
        """The collector leaves the GPU first, with nothing in flight, while the learner is idle."""
        collector, all_is_well = self._collector, not self._outcome.error and not self._outcome.signal
        answers = collector.idle and all_is_well
        collector.timeout = _LEAVE_S
        closing = collector.submit(Collector.close)
        try:
            if answers:
                closing.result()
        finally:
            left = self._processes.collector.close(_LEAVE_S, self._processes.watch.evict)
        if not left:
            raise TimeoutError(f"the collector did not leave in {_LEAVE_S:g} s, and was killed")


@contextlib.contextmanager
def _only_a_warning(command: str) -> Iterator[None]:
    try:
        yield
    except MpstrainError as error:
        log.warning("the policy is saved, but `mpstrain %s` failed on it. %s", command, error)
