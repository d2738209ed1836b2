"""Draws the report's charts as SVG."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib import colormaps, colors, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mpstrain.results.averages import Axis, Curve, Line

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


@dataclass(frozen=True)
class Pen:
    """Both values mean the same to matplotlib and to CSS, since the page draws the legend."""

    color: str
    dashes: str


def pen(index: int) -> Pen:
    return Pen(colors.to_hex(colormaps["tab10"](index % 10)), ("solid", "dashed", "dotted")[index // 10 % 3])


def time_unit(seconds: float) -> tuple[str, int]:
    """Returns the name and the seconds of the unit that suits this duration."""
    if seconds >= 2 * 3600:
        return "hours", 3600
    return ("minutes", 60) if seconds >= 2 * 60 else ("seconds", 1)


def curves(drawn: Sequence[tuple[Curve, Pen]], axis: Axis, size: tuple[float, float]) -> bytes:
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


def time_split(timings: Sequence[tuple[str, Mapping[str, float]]]) -> bytes:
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
