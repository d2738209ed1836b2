"""Writes one self-contained HTML page about one run, or about many, averaged over their seeds."""

import base64
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import jinja2

from mpstrain.contract.config.keys import as_text, invalid
from mpstrain.contract.report.records import MEASURE_PREFIX
from mpstrain.host.files import write_atomically
from mpstrain.results import averages, charts, groups, runs
from mpstrain.results.averages import Axis
from mpstrain.results.charts import Pen
from mpstrain.results.groups import Group

log = logging.getLogger(__name__)

_HEADLINE = {
    "episode/return": ("Return", charts.LARGE),
    "episode/length": ("Episode length", charts.MEDIUM),
    "time/steps_per_s": ("Steps a second", charts.MEDIUM),
}
_NOT_CURVES = ("time/", "replay/", "env_steps")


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
    found, warnings = runs.load(paths)
    for warning in warnings:
        log.warning("%s", warning)
    grouped = groups.one_for_each(found) if separate else groups.by_experiment(found)
    page = _render(", ".join(path.resolve().name for path in paths), grouped, warnings)
    try:
        if output.is_file() and (old := output.read_bytes()) and b"<title>mpstrain: " not in old:
            raise invalid(f"{output} is not a report of mpstrain's, so it was left alone. Choose another --output.")
        write_atomically(output, page.encode(errors="replace"))
    except OSError as error:
        raise invalid(f"cannot write {output}: {error.strerror}. Choose another --output.") from None


def _render(title: str, grouped: Sequence[Group], warnings: Sequence[str]) -> str:
    legend = [(group, charts.pen(index)) for index, group in enumerate(grouped)]
    tasks = dict.fromkeys(group.task for group in grouped if any(run.points for run in group.runs))
    timings = [(group.label, means) for group in grouped if (means := averages.timings(group))]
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
        time_split=_inline(charts.time_split(timings)) if timings else None,
        settings=_settings(grouped),
        has_measures=any(run.summary and run.summary.task_measures for group in grouped for run in group.runs),
        final_results=averages.final_results,
        time_unit=charts.time_unit,
    )


def _task_charts(task: str | None, legend: Sequence[tuple[Group, Pen]]) -> _TaskCharts:
    def figure(tag: str, axis: Axis) -> _Figure:
        title, size = titles.get(tag, (tag, charts.SMALL))
        drawn = [(averages.curve(group, tag, axis), pen) for group, pen in legend]
        return _Figure(title, _inline(charts.curves(drawn, axis, size)), is_large=size == charts.LARGE)

    tags = {tag for group, _ in legend for run in group.runs for point in run.points.values() for tag in point}
    measures = sorted(tag for tag in tags if tag.startswith(MEASURE_PREFIX))
    titles = _HEADLINE | {tag: (tag, charts.MEDIUM) for tag in measures}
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
