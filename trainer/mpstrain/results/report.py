"""Writes one self-contained HTML page about one run, or about many, averaged over their seeds."""

import base64
import io
import logging
import math
import statistics
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import jinja2
import numpy as np
from matplotlib import colormaps, colors, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from mpstrain.api.report import MEASURE_PREFIX
from mpstrain.config.keys import as_text, invalid
from mpstrain.host.files import write_atomically
from mpstrain.results import experiments
from mpstrain.results.experiments import Group
from mpstrain.run import scalars
from mpstrain.run.robustness import Row

log = logging.getLogger(__name__)

Axis = Literal["steps", "time"]
Array = NDArray[np.float64]

# No chart is wide enough to show more, and each point of a band adds to the size of the page.
_MOST_POINTS = 500

# These are widths and heights in inches.
LARGE, MEDIUM, SMALL = (11.0, 4.6), (5.5, 2.6), (4.0, 2.3)

_STYLE: Any = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}
_PARTS = {
    "learner_train_ms": "updates",
    "replay_ms": "replay",
    "learner_wait_ms": "waiting for the collector",
}
_GREYS = ("#44546a", "#9fb0c7", "#e2b04a")
_LABEL_CHARACTERS = 45
_ERROR_UNITS = {"velocity_error": "m/s", "yaw_rate_error": "rad/s", "body_error": "m", "joint_error": "rad"}

_HEADLINE = {
    "episode/return": ("Return", LARGE),
    "episode/length": ("Episode length", MEDIUM),
    "time/steps_per_s": ("Steps a second", MEDIUM),
}
_NOT_CURVES = ("time/", "replay/", "env_steps")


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
    score: Spread | None
    evaluation_return: Spread | None
    measures: dict[str, Spread | None]
    training_return: Spread | None
    steps_per_s: Spread | None
    seconds: Spread | None


def mean_curve(group: Group, tag: str, axis: Axis) -> Curve:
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
        score=_spread(group.scores),
        evaluation_return=_spread([summary.evaluation.mean_return for summary in summaries if summary.evaluation]),
        measures={
            name: _spread([summary.task_measures[name] for summary in summaries if name in summary.task_measures])
            for name in dict.fromkeys(name for summary in summaries for name in summary.task_measures)
        },
        training_return=_spread([value for summary in summaries if (value := summary.final_mean_reward) is not None]),
        steps_per_s=_spread([run.timings["steps_per_s"] for run in logged]),
        seconds=_spread([scalars.training_seconds(run.points)[-1] for run in logged]),
    )


def mean_timings(group: Group) -> dict[str, float]:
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


@dataclass(frozen=True)
class Pen:
    """Both values mean the same to matplotlib and to CSS, since the page draws the legend."""

    color: str
    dashes: str


def pen_of(index: int) -> Pen:
    return Pen(colors.to_hex(colormaps["tab10"](index % 10)), ("solid", "dashed", "dotted")[index // 10 % 3])


def time_unit(seconds: float) -> tuple[str, int]:
    """Returns the name and the seconds of the unit that suits this duration."""
    if seconds >= 2 * 3600:
        return "hours", 3600
    return ("minutes", 60) if seconds >= 2 * 60 else ("seconds", 1)


def curve_chart(drawn: Sequence[tuple[Curve, Pen]], axis: Axis, size: tuple[float, float]) -> bytes:
    with rc_context(_STYLE):
        axes = _axes(*size)
        if axis == "time":
            lines = [line for curve, _ in drawn for line in (curve.mean, *curve.overhangs, *curve.left_out) if line]
            unit, scale = time_unit(max((line.x[-1] for line in lines), default=0))
            axes.set_xlabel(f"wall time in {unit}")
        else:
            scale = 1
            axes.set_xlabel("environment steps")
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        for curve, own_pen in drawn:
            _draw(axes, curve, own_pen, scale)
        axes.grid(alpha=0.25)
        return _svg(axes)


def time_chart(timings: Sequence[tuple[str, Mapping[str, float]]]) -> bytes:
    """Draws one bar for each label and its timings."""
    labels = [textwrap.wrap(label, _LABEL_CHARACTERS, max_lines=4, placeholder=" ...") for label, _ in timings]
    row_height = 0.2 + 0.15 * max(map(len, labels))
    with rc_context(_STYLE):
        axes = _axes(LARGE[0], 1.1 + row_height * len(timings))
        rows, starts = range(len(timings)), [0.0] * len(timings)
        for (part, label), shade in zip(_PARTS.items(), _GREYS, strict=True):
            widths = [metrics[part] for _, metrics in timings]
            axes.barh(rows, widths, 0.6, starts, color=shade, label=label)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        beside = [metrics["collector_ms"] for _, metrics in timings]
        axes.plot(beside, rows, "D", color="#c0392b", label="the collector's own time, in parallel")
        axes.set_yticks(rows, ["\n".join(lines) for lines in labels])
        axes.invert_yaxis()
        axes.set_xlabel("milliseconds in a mean iteration of the learner")
        axes.figure.legend(loc="outside upper center", ncols=4, frameon=False)
        return _svg(axes)


def robustness_chart(rows: Sequence[Row]) -> bytes:
    """Draws a bar for each condition in each panel. The dark bars are those of the gate."""
    panels: dict[str, list[float | None]] = {"falls in %": [100 * row.falls / row.tries for row in rows]}
    for name in dict.fromkeys(name for row in rows for name in row.errors):
        panels[f"{name} in {_ERROR_UNITS.get(name, 'its unit')}"] = [row.errors.get(name) for row in rows]
    panels["torque in % of limit"] = [row.torque_share and 100 * row.torque_share for row in rows]
    panels["joint margin in rad"] = [row.joint_margin for row in rows]
    shades = ["#c0392b" if row.is_gate and row.falls else _GREYS[not row.is_gate] for row in rows]
    with rc_context(_STYLE):
        figure = Figure((LARGE[0], 0.6 + 0.22 * len(rows)), layout="constrained")
        each = figure.subplots(1, len(panels), sharey=True)
        for axes, (title, values) in zip(each, panels.items(), strict=True):
            axes.barh([row.label() for row in rows], [value or 0 for value in values], color=shades)
            axes.set_xlabel(title)
        each[0].bar_label(each[0].containers[0], [f"{row.falls} of {row.tries}" for row in rows], padding=3)
        each[0].set_xlim(0, 100)
        each[0].invert_yaxis()
        return _svg(each[0])


def _draw(axes: Axes, curve: Curve, pen: Pen, scale: int) -> None:
    def plot(line: Line, **style: Any) -> None:
        lone_point: dict[str, Any] = {"marker": "."} if len(line.x) == 1 else {}
        axes.plot(line.x / scale, line.y, color=pen.color, linestyle=pen.dashes, **(lone_point | style))

    for line in curve.overhangs:
        plot(line, linewidth=0.6, alpha=0.7)
    for line in curve.left_out:
        plot(line, linewidth=0.6, alpha=0.7, marker="x", markevery=[-1], markeredgewidth=1.5)
    if curve.mean:
        plot(curve.mean, linewidth=1.6, zorder=3)
    if curve.mean and curve.deviation is not None:
        low, high = curve.mean.y - curve.deviation, curve.mean.y + curve.deviation
        axes.fill_between(curve.mean.x / scale, low, high, color=pen.color, alpha=0.18, linewidth=0)


def _axes(width: float, height: float) -> Axes:
    return Figure((width, height), layout="constrained").add_subplot()


def _svg(axes: Axes) -> bytes:
    out = io.BytesIO()
    axes.figure.savefig(out, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return out.getvalue()


@dataclass(frozen=True)
class _Figure:
    title: str
    picture: str
    is_large: bool


@dataclass(frozen=True)
class _TaskCharts:
    """Each task has charts of its own, because the returns of two tasks share no scale."""

    task: str | None
    legend: Sequence[tuple[Group, Pen]]
    headline: dict[Axis, list[_Figure]]
    details: list[_Figure]


def write(paths: Sequence[Path], output: Path, *, separate: bool = False) -> None:
    """Reports on the runs at or beneath `paths`. With `separate`, no run is averaged with another."""
    found, warnings = experiments.load_runs(paths)
    for warning in warnings:
        log.warning("%s", warning)
    grouped = experiments.one_for_each(found) if separate else experiments.by_experiment(found)
    page = _render(", ".join(path.resolve().name for path in paths), experiments.best_first(grouped), warnings)
    try:
        if output.is_file() and (old := output.read_bytes()) and b"<title>mpstrain: " not in old:
            raise invalid(f"{output} is not a report of mpstrain's, so it was left alone. Choose another --output.")
        write_atomically(output, page.encode(errors="replace"))
    except OSError as error:
        raise invalid(f"cannot write {output}: {error.strerror}. Choose another --output.") from None


def _render(title: str, grouped: Sequence[Group], warnings: Sequence[str]) -> str:
    legend = [(group, pen_of(index)) for index, group in enumerate(grouped)]
    tasks = dict.fromkeys(group.task for group in grouped if any(run.points for run in group.runs))
    timings = [(group.label, means) for group in grouped if (means := mean_timings(group))]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mpstrain.results", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return templates.get_template("page.html.j2").render(
        title=title,
        warnings=warnings,
        legend=legend,
        runs=[(run, pen) for group, pen in legend for run in group.runs],
        tasks=[_task_charts(task, [(group, pen) for group, pen in legend if group.task == task]) for task in tasks],
        time_split=_inline(time_chart(timings)) if timings else None,
        robustness=[
            (run, pen, _inline(robustness_chart(run.robustness.rows)))
            for group, pen in legend
            for run in group.runs
            if run.robustness
        ],
        settings=_settings(grouped),
        has_measures=any(run.summary and run.summary.task_measures for group in grouped for run in group.runs),
        final_results=final_results,
        time_unit=time_unit,
    )


def _task_charts(task: str | None, legend: Sequence[tuple[Group, Pen]]) -> _TaskCharts:
    def figure(tag: str, axis: Axis) -> _Figure:
        title, size = titles.get(tag, (tag, SMALL))
        drawn = [(mean_curve(group, tag, axis), pen) for group, pen in legend]
        return _Figure(title, _inline(curve_chart(drawn, axis, size)), is_large=size == LARGE)

    tags = {tag for group, _ in legend for run in group.runs for point in run.points.values() for tag in point}
    measures = sorted(tag for tag in tags if tag.startswith(MEASURE_PREFIX))
    titles = _HEADLINE | {tag: (tag, MEDIUM) for tag in measures}
    others = sorted(tag for tag in tags - titles.keys() if not tag.startswith(_NOT_CURVES))
    headline = {axis: [figure(tag, axis) for tag in titles if tag in tags] for axis in get_args(Axis)}
    return _TaskCharts(task, legend, headline, [figure(tag, "steps") for tag in others])


def _settings(grouped: Sequence[Group]) -> dict[str, list[str]]:
    """Returns each group's values: for one group of the keys that the user set, and always of those that differ."""
    configs = [run.config for group in grouped for run in group.runs if run.config]

    def texts(key: str, group: Group) -> list[str]:
        return [as_text(run.config.values[key]) for run in group.runs if run.config and key in run.config.values]

    def differs(key: str) -> bool:
        return len({as_text(config.values.get(key, "")) for config in configs}) > 1

    shown = set(filter(differs, set().union(*(config.values for config in configs))))
    if len(grouped) == 1:
        shown.update(key for config in configs for key in config.given if key in config.values)
    shown.discard("training.log_dir")
    return {key: [", ".join(dict.fromkeys(texts(key, group))) for group in grouped] for key in sorted(shown)}


def _inline(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
