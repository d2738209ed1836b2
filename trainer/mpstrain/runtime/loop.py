"""The schedule that lets collector and learner overlap, and still gives the same result on every run.

Chunk k is collected with the weights after iteration k - 2, and batch k is drawn from chunks up to k - 1.
Timing never decides what is learned, so MPS, the pipeline and a resume change speed only.
"""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from mpstrain.contract.errors import InputError
from mpstrain.contract.reasons import Reason
from mpstrain.host.files import write_atomically
from mpstrain.results import run_files, snapshot
from mpstrain.results.run_files import RunConfig
from mpstrain.runtime import checkpoints
from mpstrain.runtime.collector_link import CollectorLink
from mpstrain.runtime.learner import Learner, diverged
from mpstrain.runtime.monitor import Monitor
from mpstrain.runtime.reporter import Reporter

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self, run: RunConfig, path: Path, learner: Learner, collector: CollectorLink, reporter: Reporter
    ) -> None:
        self._run, self._config, self._path = run, run.config(), path
        self._learner, self._collector, self._reporter = learner, collector, reporter
        self.resumed_from: int | None = None
        self.checkpoint: Path | None = None
        self.mean_return: float | None = None
        self._best_return = -math.inf
        self._unsaved_best: snapshot.Snapshot | None = None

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
        same_task = own is not None or header.run.same_worlds(self._run)
        if not self._collector.call("restore", collector_state, same_task):
            learner.pipeline.ring.cut_episodes()
        self.resumed_from, self.mean_return = header.iteration, header.mean_return
        if own:
            self._note(own, header)
            self._best_return = _stored_best(self._path)

    def run(self, monitor: Monitor, should_stop: Callable[[], object], on_iteration: Callable[[], None]) -> None:
        """Once `should_stop` is true it does one more iteration, to drain the collector, and saves."""
        learner, collector, algo = self._learner, self._collector, self._config.algo
        last = algo.max_iterations

        def saves_at(iteration: int) -> bool:
            return iteration == last or (algo.save_interval > 0 and iteration % algo.save_interval == 0)

        def request_after(chunk: int) -> None:
            # The collector serves requests in order, so its state is taken between the two chunks.
            if chunk > learner.iteration and saves_at(chunk):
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
            if saves_at(done):
                self._save()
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
        if math.isfinite(score := figures.get("episode/return", math.nan)):
            self.mean_return = score
            if score > self._best_return:
                self._best_return, self._unsaved_best = score, learner.policy_snapshot(score)

    def _report(self, monitor: Monitor) -> None:
        ingress = self._learner.channel.ingress.evidence(self._config.training.replay_pipeline, closed=False)
        monitor.report(self._learner.iteration, self.mean_return, ingress)

    def _save(self) -> None:
        policy = self._learner.policy_snapshot(self.mean_return)
        files = self._learner.files(policy, self._collector.result())
        keep = self._config.training.keep_checkpoints
        self._note(checkpoints.write(self._path, self._learner.iteration, files, keep), policy.header)
        # Before any episode has ended, the latest policy is the best that we know of.
        if best := policy if self._best_return == -math.inf else self._unsaved_best:
            write_atomically(self._path / run_files.BEST_POLICY, best.encode())
            self._unsaved_best = None

    def _note(self, checkpoint: Path, header: snapshot.Header) -> None:
        self.checkpoint = checkpoint
        name = checkpoint.relative_to(self._path).as_posix()
        self._reporter.update(last_checkpoint=name, policy_sha256=header.policy_sha256)


def _stored_best(path: Path) -> float:
    try:
        score = snapshot.load(path / run_files.BEST_POLICY).header.mean_return
    except InputError:
        return -math.inf
    return -math.inf if score is None else score
