"""Shows a run as it goes: in TensorBoard, in its report, on the terminal, and in W&B if asked."""

import collections
import logging
import math
import sys
import time
from collections.abc import Callable

from mpstrain.contract.report.evidence import ReplayIngress
from mpstrain.contract.report.records import Progress
from mpstrain.results.run_files import RunConfig
from mpstrain.results.scalars import ScalarWriter
from mpstrain.runtime.reporter import Reporter
from mpstrain.runtime.run_directory import RunDirectory

log = logging.getLogger(__name__)

_REPORT_S, _LINE_S = 1.0, 10.0
_MOST_POINTS = 500


class Monitor:
    """Each point holds the means of a window of iterations, so that logging costs a fast run nothing."""

    def __init__(self, run_config: RunConfig, directory: RunDirectory, done: int, reporter: Reporter) -> None:
        config = run_config.config()
        self._total = config.algo.max_iterations
        self._steps = config.training.env_steps_per_sync * config.algo.num_envs
        # Each of these intervals divides 100, so that `metrics --last 100` is exact.
        self._every = next((n for n in (1, 2, 5, 10, 20, 50) if self._total <= n * _MOST_POINTS), 100)
        self._directory, self._reporter = directory, reporter
        self._scalars = ScalarWriter(directory.path, done + 1)
        self._can_write = True
        self._also: list[Callable[[int, dict[str, float]], None]] = []
        self._finish: list[Callable[[], object]] = [self._flush]
        if config.training.logger == "wandb":
            from mpstrain.runtime.wandb_log import WandbLog

            wandb = WandbLog(run_config, directory.path)
            self._also.append(wandb.add)
            self._finish.append(wandb.finish)
        self._show = self._bar() if sys.stderr.isatty() else self._line
        self._window: dict[str, float] = collections.defaultdict(float)
        self._marks = collections.deque([(time.monotonic(), done)], maxlen=10)
        self._reported = self._printed = -math.inf

    def logs_at(self, iteration: int) -> bool:
        return iteration % self._every == 0 or iteration == self._total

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

    def report(self, iteration: int, mean_return: float | None, ingress: ReplayIngress) -> None:
        self._reported = time.monotonic()
        (then, done_then), now = self._marks[0], self._reported
        self._marks.append((now, iteration))
        rate = (iteration - done_then) / (now - then) if iteration > done_then else None
        progress = Progress(
            iteration=iteration,
            total=self._total,
            env_steps=iteration * self._steps,
            steps_per_second=rate and round(rate * self._steps, 1),
            mean_return=mean_return and float(f"{mean_return:.5g}"),
            seconds_left=round((self._total - iteration) / rate) if rate else None,
        )
        self._reporter.update(progress=progress, replay_ingress=ingress)
        self._flush()
        self._show(progress)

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

    def _line(self, progress: Progress) -> None:
        if self._reported - self._printed >= _LINE_S or progress.iteration == progress.total:
            self._printed = self._reported
            log.info("%s", f"iteration {progress.iteration}/{progress.total}  {progress.remarks()}".rstrip())

    def _bar(self) -> Callable[[Progress], None]:
        from rich import console, progress

        columns = progress.BarColumn(), progress.MofNCompleteColumn(), "{task.description}"
        bar = progress.Progress(*columns, console=console.Console(stderr=True), auto_refresh=False)
        task = bar.add_task("", total=self._total)
        bar.start()
        self._finish.append(bar.stop)
        return lambda now: bar.update(task, completed=now.iteration, description=now.remarks(), refresh=True)
