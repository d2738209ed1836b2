"""Keeps track of how a run goes: where its time is spent, its metrics, and its best policy so far."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mpstrain.contract.report.records import CONTACT_OVERFLOWS
from mpstrain.runtime.collector.server import Collected
from mpstrain.runtime.learner.learner import BestPolicy, Learner, diverged
from mpstrain.runtime.monitor import Monitor

log = logging.getLogger(__name__)


class Tracker:
    def __init__(self, learner: Learner, monitor: Monitor, mean_return: float | None, best: BestPolicy) -> None:
        self.mean_return, self.best = mean_return, best
        self.contact_overflows: int | None = None
        self._learner, self._monitor = learner, monitor
        self._iteration_began = time.perf_counter()

    def logs_at(self, iteration: int) -> bool:
        return self._monitor.logs_at(iteration)

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._monitor.add_time(part, time.perf_counter() - began)

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leaves the block out of the time of an iteration."""
        yield
        self._iteration_began = time.perf_counter()

    def end_iteration(self, collected: Collected) -> None:
        monitor, now = self._monitor, time.perf_counter()
        monitor.add_time("collector", collected.seconds)
        monitor.add_iteration(now - self._iteration_began)
        self._iteration_began = now
        if monitor.logs_at(self._learner.iteration):
            self._log(collected.metrics)
        if monitor.is_due() and self._learner.iteration < self._learner.last_iteration:
            self.report()

    def report(self) -> None:
        self._monitor.report(self._learner.iteration, self.mean_return, self._learner.ingress(closed=False))

    def _log(self, task_metrics: dict[str, float]) -> None:
        learner = self._learner
        learner_metrics = learner.metrics()
        if not all(map(math.isfinite, learner_metrics.values())):
            raise diverged(learner.iteration)
        self._monitor.log(learner.iteration, task_metrics | learner_metrics)
        if CONTACT_OVERFLOWS in task_metrics:
            self._note_overflows(round(task_metrics[CONTACT_OVERFLOWS]))
        if math.isfinite(score := task_metrics.get("episode/return", math.nan)):
            self.mean_return = score
            if score > self.best.mean_return:
                self.best = BestPolicy(score, learner.policy_snapshot(score))

    def _note_overflows(self, count: int) -> None:
        if count and not self.contact_overflows:
            log.warning(
                "MuJoCo Warp had no room for some contacts, so parts passed through each other. The metric %s counts "
                "those steps. If they are many, raise env.max_contacts and env.max_constraints.",
                CONTACT_OVERFLOWS,
            )
        self.contact_overflows = count
