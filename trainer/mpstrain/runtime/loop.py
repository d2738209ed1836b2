"""The schedule that lets collector and learner overlap, and still gives the same result on every run.

Chunk k is collected with the weights after iteration k - 2, and batch k is drawn from chunks up to k - 1.
Timing never decides what is learned, so MPS, the pipeline and a resume change speed only.
"""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.evidence import NOT_CAPTURABLE, CollectorExecution, Execution
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.report.records import CONTACT_OVERFLOWS
from mpstrain.results import run_files, snapshot
from mpstrain.runtime import checkpoints
from mpstrain.runtime.collector_link import CollectorLink
from mpstrain.runtime.learner import Learner, diverged
from mpstrain.runtime.monitor import Monitor
from mpstrain.runtime.saver import Contents, Saver

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, path: Path, learner: Learner, collector: CollectorLink, saver: Saver) -> None:
        self._config, self._path = learner.run.config(), path
        self._learner, self._collector, self._saver = learner, collector, saver
        self.resumed_from: int | None = None
        self.mean_return: float | None = None
        self.contact_overflows: int | None = None
        self._best_return = -math.inf
        self._best: snapshot.Snapshot | None = None

    def restore(self) -> None:
        """From the run's own newest checkpoint, or else from `training.init_from`."""
        training, learner = self._config.training, self._learner
        source = own = checkpoints.resume_point(self._path)
        if not own and training.init_from:
            weights_only = training.init_weights_only
            source = checkpoints.starting_point(Path(training.init_from).expanduser(), weights_only=weights_only)
            if weights_only:
                log.info("starting from the weights of %s", source)
                learner.take_weights(source)
                return
        if not source:
            return
        log.info("resuming from %s", source)
        header, collector_state = learner.restore(source)
        if not own and header.iteration == self._config.algo.max_iterations:
            raise InputError(Reason.CONFIG_MISMATCH, f"{source} is at algo.max_iterations already. Raise that.")
        same_task = own is not None or header.run.same_worlds(learner.run)
        if not self._collector.call("restore", collector_state, same_task):
            learner.pipeline.ring.cut_episodes()
        self.resumed_from, self.mean_return = header.iteration, header.mean_return
        if own:
            self._saver.note(own, header)
            self._best_return = _stored_best(self._path)

    def prepare(self) -> Execution:
        """Both processes compile and capture their work, at the same time."""
        learner = self._learner
        if learner.iteration == self._config.algo.max_iterations:
            return learner.updater.execution()
        self._collector.submit("prepare")
        learner.updater.prepare(learner.pipeline.gathers)
        collector: CollectorExecution = self._collector.result()
        execution = learner.updater.execution().model_copy(update={"collector": collector})
        for part, how in (("updates", execution), ("task", collector.task)):
            if how.fallback:
                # For most tasks of others this is no fault, and nothing was tried.
                level = logging.INFO if how.fallback == NOT_CAPTURABLE else logging.WARNING
                log.log(level, "the %s will run %s, which is slower. %s", part, how.remarks(), how.fallback)
        return execution

    def run(self, monitor: Monitor, should_stop: Callable[[], object], on_iteration: Callable[[], None]) -> None:
        """Once `should_stop` is true it does one more iteration, to drain the collector, and saves."""
        learner, collector, saver = self._learner, self._collector, self._saver
        last, saves = self._config.algo.max_iterations, set[int]()

        def request_after(chunk: int) -> None:
            # The collector serves requests in order, so its state is taken between the two chunks.
            if chunk > learner.iteration and (chunk == last or saver.schedules(chunk)):
                saves.add(chunk)
                collector.submit("save")
            if chunk < last:
                collector.submit("collect", chunk + 1, learner.random_until, monitor.logs_at(chunk + 1))

        self._report(monitor)
        if learner.iteration == last:
            return
        request_after(learner.iteration)
        request_after(learner.iteration + 1)
        learner.prefetch()
        started = time.perf_counter()
        while learner.iteration < last:
            learner.train()
            trained = time.perf_counter()
            figures = collector.result()
            arrived = time.perf_counter()
            learner.commit()
            committed = time.perf_counter()
            done = learner.iteration
            learner.channel.publish_weights(done)
            if should_stop():
                last = min(last, done + 1)
            if done < last:
                request_after(done + 1)
            ended = time.perf_counter()
            monitor.time(
                iteration=ended - started,
                learner_train=(trained - started) + (ended - committed),
                learner_wait=arrived - trained,
                replay=committed - arrived,
                collector=figures.pop("collector_s"),
            )
            if monitor.logs_at(done):
                self._log(monitor, figures)
            if done in saves:
                saves.remove(done)
                (saver.save_last if done == last else saver.save)(self._checkpoint_contents)
                ended = time.perf_counter()
            if done == last or monitor.is_due():
                self._report(monitor)
            started = ended
            on_iteration()

    def _log(self, monitor: Monitor, figures: dict[str, float]) -> None:
        learner = self._learner
        losses = learner.updater.figures()
        if not all(map(math.isfinite, losses.values())):
            raise diverged(learner.iteration)
        replay = {
            "replay/rows": learner.pipeline.ring.filled * learner.pipeline.ring.num_envs,
            "replay/ingress_occupancy": learner.channel.ingress.occupancy,
            "replay/dropped_transitions": learner.guard.dropped,
        }
        monitor.log(learner.iteration, figures | {f"learner/{n}": value for n, value in losses.items()} | replay)
        if CONTACT_OVERFLOWS in figures:
            self._note_overflows(round(figures[CONTACT_OVERFLOWS]))
        if math.isfinite(score := figures.get("episode/return", math.nan)):
            self.mean_return = score
            if score > self._best_return:
                self._best_return, self._best = score, learner.policy_snapshot(score)

    def _note_overflows(self, count: int) -> None:
        if count and not self.contact_overflows:
            log.warning(
                "MuJoCo Warp had no room for some contacts, so parts passed through each other. The metric %s counts "
                "those steps. If they are many, raise env.max_contacts and env.max_constraints.",
                CONTACT_OVERFLOWS,
            )
        self.contact_overflows = count

    def _report(self, monitor: Monitor) -> None:
        ingress = self._learner.channel.ingress.evidence(self._learner.pipeline.name, closed=False)
        monitor.report(self._learner.iteration, self.mean_return, ingress)

    def _checkpoint_contents(self) -> Contents:
        policy = self._learner.policy_snapshot(self.mean_return)
        files = self._learner.files(policy, self._collector.result())
        # Before any episode has ended, the latest policy is the best that we know of.
        return Contents(policy.header, files, policy if self._best_return == -math.inf else self._best)


def _stored_best(path: Path) -> float:
    try:
        score = snapshot.load(path / run_files.BEST_POLICY).header.mean_return
    except InputError:
        return -math.inf
    return -math.inf if score is None else score
