"""Draws the report's charts as SVG."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import colormaps, colors, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mpstrain.results.scalars import Points

_STYLE: Any = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}
_PARTS = {
    "learner_train_ms": "updates",
    "replay_ms": "replay",
    "learner_wait_ms": "waiting for the collector",
}
_GREYS = ("#44546a", "#9fb0c7", "#e2b04a")


def color(index: int) -> str:
    return colors.to_hex(colormaps["tab10"](index % 10))


def curve(runs: Sequence[Points], tag: str) -> bytes:
    with rc_context(_STYLE):
        axes = _axes(2.3)
        for index, points in enumerate(runs):
            found = [(scalars["env_steps"], scalars[tag]) for scalars in points.values() if tag in scalars]
            if tag.startswith("time/"):
                # Before the first update a run is many times faster, which would flatten the rest.
                found = found[sum("learner/critic" not in scalars for scalars in points.values()) + 1 :]
            style = {"linestyle": ("-", "--", ":")[index // 10 % 3], "marker": "." if len(found) == 1 else ""}
            axes.plot([x for x, _ in found], [y for _, y in found], color=color(index), linewidth=1.3, **style)  # type: ignore[arg-type]
        axes.set_xlabel("environment steps")
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        return _svg(axes)


def time_split(timings: Mapping[str, Mapping[str, float]]) -> bytes:
    with rc_context(_STYLE):
        axes = _axes(1.1 + 0.35 * len(timings), width=9)
        rows, starts = range(len(timings)), [0.0] * len(timings)
        for (part, label), shade in zip(_PARTS.items(), _GREYS, strict=True):
            widths = [metrics[part] for metrics in timings.values()]
            axes.barh(rows, widths, 0.6, starts, color=shade, label=label)
            starts = [start + width for start, width in zip(starts, widths, strict=True)]
        beside = [metrics["collector_ms"] for metrics in timings.values()]
        axes.plot(beside, rows, "D", color="#c0392b", label="the collector's own time, in parallel")
        axes.set_yticks(rows, list(timings))
        axes.invert_yaxis()
        axes.set_xlabel("milliseconds in a mean iteration of the learner")
        axes.figure.legend(loc="outside upper center", ncols=4, frameon=False)
        return _svg(axes)


def _axes(height: float, width: float = 4) -> Axes:
    return Figure((width, height), layout="constrained").add_subplot()


def _svg(axes: Axes) -> bytes:
    out = io.BytesIO()
    axes.figure.savefig(out, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
    return out.getvalue()
