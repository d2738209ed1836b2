"""Keeps track of how a run goes, and shows that in TensorBoard, in its report, on the terminal, and in W&B if asked."""

import collections
import logging
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mpstrain.api.report import CONTACT_OVERFLOWS, MEASURE_PREFIX, Progress, describe_score
from mpstrain.config.config import Config
from mpstrain.results.evaluate import score_of
from mpstrain.run.directory import RunDirectory
from mpstrain.run.scalars import ScalarWriter
from mpstrain.training.collector import Collected
from mpstrain.training.learner import Learner, Peak, diverged
from mpstrain.training.reporter import Reporter

log = logging.getLogger(__name__)

_REPORT_S, _LINE_S = 1.0, 10.0
_MOST_POINTS, _SCORED_POINTS = 500, 10


class Monitor:
    """Each point holds the means of a window of iterations, so that logging costs a fast run nothing."""

    def __init__(self, config: Config, directory: RunDirectory, done: int, reporter: Reporter) -> None:
        self._steps = config.training.env_steps_per_sync * config.algo.num_envs
        # Each of these intervals divides 100, so that `metrics --last 100` is exact.
        self._every = next((n for n in (1, 2, 5, 10, 20, 50) if config.algo.max_iterations <= n * _MOST_POINTS), 100)
        self._directory, self._reporter = directory, reporter
        self._scalars = ScalarWriter(directory.path, done + 1)
        self._can_write = True
        self._also: list[Callable[[int, dict[str, float]], None]] = []
        self._finish: list[Callable[[], object]] = [self._flush]
        if config.training.logger == "wandb":
            wandb = WandbLog(config, directory.path)
            self._also.append(wandb.add)
            self._finish.append(wandb.finish)
        self._show = self._bar() if sys.stderr.isatty() else self._line
        self._window: dict[str, float] = collections.defaultdict(float)
        self._marks = collections.deque([(time.monotonic(), done)], maxlen=10)
        self._reported = self._printed = -math.inf

    def logs_at(self, iteration: int) -> bool:
        return iteration % self._every == 0

    def add_time(self, part: str, seconds: float) -> None:
        self._window[part] += seconds

    def add_iteration(self, seconds: float) -> None:
        self._window["iteration"] += seconds
        self._window["iterations"] += 1

    def log(self, iteration: int, scalars: dict[str, float]) -> None:
        count = self._window.pop("iterations")
        timings = {f"time/{name}_ms": 1000 * total / count for name, total in self._window.items()}
        self._window.clear()
        speed = {
            "time/iterations": count,
            "time/steps_per_s": 1000 * self._steps / timings["time/iteration_ms"],
        }
        scalars = scalars | timings | speed | {"env_steps": iteration * self._steps}
        for add in (self._scalars.add, *self._also):
            add(iteration, scalars)

    def is_due(self) -> bool:
        return time.monotonic() - self._reported >= _REPORT_S

    def report(self, learner: Learner, mean_return: float | None, score: str) -> None:
        iteration, total = learner.iteration, learner.last_iteration
        self._reported = time.monotonic()
        (then, done_then), now = self._marks[0], self._reported
        self._marks.append((now, iteration))
        rate = (iteration - done_then) / (now - then) if iteration > done_then else None
        progress = Progress(
            iteration=iteration,
            total=total,
            env_steps=iteration * self._steps,
            steps_per_second=rate and round(rate * self._steps, 1),
            mean_return=mean_return and float(f"{mean_return:.5g}"),
            seconds_left=round(min((total - iteration) / rate, learner.clock.seconds_left)) if rate else None,
        )
        self._reporter.update(progress=progress, replay_ingress=learner.ingress(closed=False))
        self._flush()
        self._show(progress, f"{progress.remarks()}  {score}".strip())

    def close(self) -> None:
        for finish in reversed(self._finish):
            finish()

    def _flush(self) -> None:
        """Metrics that cannot be written wait in memory. They are not worth the training since the last checkpoint."""
        try:
            self._scalars.flush(self._directory.path)
        except OSError as error:
            if self._can_write:
                log.warning("cannot write the metrics: %s. The next checkpoint needs that mended.", error)
            self._can_write = False
        else:
            self._can_write = True

    def _line(self, progress: Progress, remarks: str) -> None:
        if self._reported - self._printed >= _LINE_S or progress.iteration == progress.total:
            self._printed = self._reported
            log.info("%s", f"iteration {progress.iteration}/{progress.total}  {remarks}".rstrip())

    def _bar(self) -> Callable[[Progress, str], None]:
        from rich import console, progress

        columns = progress.BarColumn(), progress.MofNCompleteColumn(), "{task.description}"
        bar = progress.Progress(*columns, console=console.Console(stderr=True), auto_refresh=False)
        task = bar.add_task("")
        bar.start()
        self._finish.append(bar.stop)
        return lambda now, text: bar.update(
            task, completed=now.iteration, total=now.total, description=text, refresh=True
        )


class Tracker:
    def __init__(self, learner: Learner, monitor: Monitor, mean_return: float | None, peak: Peak) -> None:
        self.mean_return, self.peak = mean_return, peak
        # Few episodes end within one point of the log, so each measure of the score is a mean over several.
        self._recent = {name: collections.deque[float](maxlen=_SCORED_POINTS) for name in learner.spec.score}
        self.contact_overflows: int | None = None
        self._learner, self._monitor = learner, monitor
        self._iteration_began = time.perf_counter()

    def logs_at(self, iteration: int) -> bool:
        return self._monitor.logs_at(iteration) or iteration == self._learner.last_iteration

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
        if self.logs_at(self._learner.iteration):
            self._log(collected.metrics)
        if monitor.is_due() and self._learner.iteration < self._learner.last_iteration:
            self.report()

    def report(self) -> None:
        self._monitor.report(self._learner, self.mean_return, describe_score(self._score(), self._measures()))

    def _measures(self) -> dict[str, float]:
        return {name: statistics.fmean(values) for name, values in self._recent.items() if values}

    def _score(self) -> float | None:
        return score_of(self._learner.spec, self.mean_return, self._measures())

    def _log(self, task_metrics: dict[str, float]) -> None:
        learner = self._learner
        learner_metrics = learner.metrics()
        if not all(map(math.isfinite, learner_metrics.values())):
            raise diverged(learner.iteration)
        self._monitor.log(learner.iteration, task_metrics | learner_metrics)
        if CONTACT_OVERFLOWS in task_metrics:
            self.contact_overflows = round(task_metrics[CONTACT_OVERFLOWS])
        for name, values in self._recent.items():
            if math.isfinite(value := task_metrics.get(MEASURE_PREFIX + name, math.nan)):
                values.append(value)
        if math.isfinite(mean_return := task_metrics.get("episode/return", math.nan)):
            self.mean_return = mean_return
        if (score := self._score()) is not None and score > self.peak.score:
            self.peak = Peak(score, learner.policy_snapshot(self.mean_return, score))


class WandbLog:
    """Logs to W&B. If W&B is out of reach, only its curves are lost, and never the training."""

    def __init__(self, config: Config, directory: Path) -> None:
        # It is optional, and takes seconds to import.
        import wandb

        self._run = None
        try:
            self._run = wandb.init(
                id=config.run_id,
                resume="allow",
                project=os.environ.get("WANDB_PROJECT", "mpstrain"),
                name=os.environ.get("WANDB_NAME", directory.name),
                dir=directory,
                config={
                    "task": config.task,
                    "algorithm": config.algorithm,
                    "simulator": config.simulator,
                    **config.values,
                },
                settings=wandb.Settings(console="off", silent=True),
            )
        except wandb.Error as error:
            log.warning("W&B is not used: %s Check WANDB_API_KEY, or set WANDB_MODE=offline.", error)
        else:
            # W&B's own step cannot go back, and a resumed run repeats the iterations since its checkpoint.
            self._run.define_metric("*", step_metric="iteration")

    def add(self, iteration: int, scalars: dict[str, float]) -> None:
        if self._run:
            self._run.log(scalars | {"iteration": iteration})

    def finish(self) -> None:
        if self._run:
            self._run.finish()
