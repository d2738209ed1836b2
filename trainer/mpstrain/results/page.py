"""Writes one self-contained HTML page about one run, or about several laid over each other."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from mpstrain.contract.config.keys import as_text, invalid
from mpstrain.contract.report.records import Summary
from mpstrain.host.files import write_atomically
from mpstrain.results import charts, run_files, scalars
from mpstrain.results.run_files import RunConfig

_HEADLINE = {
    "episode/return": "Return",
    "episode/length": "Episode length",
    "time/steps_per_s": "Steps a second",
}
_NOT_CURVES = ("time/", "replay/", "env_steps")


@dataclass(frozen=True)
class _Run:
    name: str
    color: str
    # A run that was refused has no configuration, and one that still runs has no summary.
    config: RunConfig | None
    summary: Summary | None
    points: scalars.Points


def write(paths: Sequence[Path], output: Path) -> None:
    names = [path.resolve().name for path in paths]
    runs = [
        _read(path, name if names.count(name) == 1 else str(path), i)
        for i, (path, name) in enumerate(zip(paths, names, strict=True))
    ]
    tags = {tag for run in runs for point in run.points.values() for tag in point}
    others = sorted(tag for tag in tags - _HEADLINE.keys() if not tag.startswith(_NOT_CURVES))
    timings = {run.name: scalars.mean_timings(run.points, max(run.points)) for run in runs if run.points}

    def curves(titles: dict[str, str]) -> dict[str, str]:
        return {titles[tag]: _inline(charts.curve([run.points for run in runs], tag)) for tag in titles if tag in tags}

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mpstrain.results", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = templates.get_template("page.html.j2").render(
        runs=runs,
        headline=curves(_HEADLINE),
        details=curves({tag: tag for tag in others}),
        time_split=_inline(charts.time_split(timings)) if timings else None,
        timings=timings,
        settings=_settings(runs),
    )
    try:
        if output.is_file() and (old := output.read_bytes()) and b"<title>mpstrain: " not in old:
            raise invalid(f"{output} is not a report of mpstrain's, so it was left alone. Choose another --output.")
        write_atomically(output, page.encode())
    except OSError as error:
        raise invalid(f"cannot write {output}: {error.strerror}. Choose another --output.") from None


def _read(path: Path, name: str, index: int) -> _Run:
    run_files.require_run(path)
    config, summary = path / run_files.CONFIG, path / run_files.SUMMARY
    return _Run(
        name,
        charts.color(index),
        run_files.read(RunConfig, config) if config.exists() else None,
        run_files.read(Summary, summary) if summary.exists() else None,
        scalars.read_points(path),
    )


def _settings(runs: Sequence[_Run]) -> dict[str, list[str]]:
    """Returns the settings to show: for one run those that the user set, and for several those that differ."""
    values = [run.config.values if run.config else {} for run in runs]
    rows = {key: [as_text(own[key]) if key in own else "" for own in values] for key in sorted(set().union(*values))}
    rows.pop("training.log_dir", None)
    if len(runs) == 1:
        return {key: row for key, row in rows.items() if runs[0].config and key in runs[0].config.given}
    return {key: row for key, row in rows.items() if len(set(row)) > 1}


def _inline(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
