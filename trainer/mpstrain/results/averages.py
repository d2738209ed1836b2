"""Averages a group's curves and final results over its runs."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mpstrain.results import scalars
from mpstrain.results.groups import Group

Axis = Literal["steps", "time"]
Array = NDArray[np.float64]

# No chart is wide enough to show more, and each point of a band adds to the size of the page.
_MOST_POINTS = 500


@dataclass(frozen=True)
class Line:
    x: Array
    y: Array


@dataclass(frozen=True)
class Curve:
    """Holds what is drawn for one group in one chart."""

    mean: Line | None
    # This is the sample standard deviation at each point of the mean. One run has none.
    deviation: Array | None
    # These are the parts of the averaged runs that lie before or after the mean.
    overhangs: Sequence[Line]
    left_out: Sequence[Line]


@dataclass(frozen=True)
class Spread:
    count: int
    mean: float
    deviation: float | None
    lowest: float
    highest: float


@dataclass(frozen=True)
class FinalResults:
    """Only completed runs count in these numbers. `not_completed` counts the others by their status."""

    not_completed: Counter[str]
    evaluation_return: Spread | None
    measures: dict[str, Spread | None]
    training_return: Spread | None
    steps_per_s: Spread | None
    seconds: Spread | None


def curve(group: Group, tag: str, axis: Axis) -> Curve:
    """The mean spans only what all of its runs cover, so that it neither jumps where one ends nor extrapolates."""
    averaged_names = {run.name for run in group.averaged}
    lines = {run.name: line for run in group.runs if (line := _line(run.points, tag, axis))}
    averaged = [line for name, line in lines.items() if name in averaged_names]
    left_out = [line for name, line in lines.items() if name not in averaged_names]
    if len(averaged) < 2:
        return Curve(averaged[0] if averaged else None, None, [], left_out)
    start, end = max(line.x[0] for line in averaged), min(line.x[-1] for line in averaged)
    if start > end:
        return Curve(None, None, averaged, left_out)
    x = np.unique(np.concatenate([line.x for line in averaged]))
    x = x[(start <= x) & (x <= end)]
    if len(x) > _MOST_POINTS:
        x = np.linspace(start, end, _MOST_POINTS)
    values = np.array([np.interp(x, line.x, line.y) for line in averaged])
    overhangs = [_part(line, line.x[0], start) for line in averaged if line.x[0] < start]
    overhangs += [_part(line, end, line.x[-1]) for line in averaged if line.x[-1] > end]
    return Curve(Line(x, values.mean(axis=0)), values.std(axis=0, ddof=1), overhangs, left_out)


def final_results(group: Group) -> FinalResults:
    summaries = [run.summary for run in group.completed if run.summary]
    logged = [run for run in group.completed if run.points]
    return FinalResults(
        not_completed=Counter(run.status for run in group.runs if run.status != "completed"),
        evaluation_return=_spread([summary.evaluation.mean_return for summary in summaries if summary.evaluation]),
        measures={
            name: _spread([summary.task_measures[name] for summary in summaries if name in summary.task_measures])
            for name in dict.fromkeys(name for summary in summaries for name in summary.task_measures)
        },
        training_return=_spread([value for summary in summaries if (value := summary.final_mean_reward) is not None]),
        steps_per_s=_spread([run.timings["steps_per_s"] for run in logged]),
        seconds=_spread([scalars.training_seconds(run.points)[-1] for run in logged]),
    )


def timings(group: Group) -> dict[str, float]:
    """Returns the mean timings of the averaged runs, or of the failed ones if no other has logged any."""
    each = [run.timings for run in group.averaged or group.runs if run.points]
    return {name: statistics.fmean(own[name] for own in each) for name in each[0]} if each else {}


def _line(points: scalars.Points, tag: str, axis: Axis) -> Line | None:
    logged = points.values()
    positions = scalars.training_seconds(points) if axis == "time" else [point["env_steps"] for point in logged]
    found = [(x, point[tag]) for x, point in zip(positions, logged, strict=True) if tag in point]
    if tag.startswith("time/"):
        # Before the first update a run is many times faster, which would flatten the rest.
        found = found[sum("learner/critic" not in point for point in logged) + 1 :]
    finite = [(x, y) for x, y in found if math.isfinite(y)]
    return Line(*np.array(finite).T) if finite else None


def _part(line: Line, start: float, end: float) -> Line:
    x = np.concatenate(([start], line.x[(start < line.x) & (line.x < end)], [end]))
    return Line(x, np.interp(x, line.x, line.y))


def _spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return Spread(len(values), statistics.fmean(values), deviation, min(values), max(values))
