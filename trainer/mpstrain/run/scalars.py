"""Writes TensorBoard event files in batches, and reads them back for `metrics` and `report`.

TensorBoard's own writer keeps its file open on a thread, which one failed write ends for good. Ours outlives a full
disk and a directory that is moved or made again. Its reader stops at the first damage, and says nothing.
"""

import io
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.summary.writer.record_writer import RecordWriter

from mpstrain.config.keys import invalid
from mpstrain.run import layout

log = logging.getLogger(__name__)

Points = dict[int, dict[str, float]]


class ScalarWriter:
    def __init__(self, directory: Path, first_iteration: int) -> None:
        # TensorBoard reads the files in the order of their names.
        self._name = layout.EVENTS.replace("*", f"{int(time.time())}.{len(list(directory.glob(layout.EVENTS))):06d}")
        self._pending = io.BytesIO()
        self._records = RecordWriter(self._pending)
        self._add(Event(file_version="brain.Event:2"))
        # This event makes readers drop what an earlier attempt logged beyond its last checkpoint.
        self._add(Event(step=first_iteration, session_log=SessionLog(status=SessionLog.START)))

    def add(self, iteration: int, scalars: Mapping[str, float]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self._add(Event(step=iteration, summary={"value": values}))

    def flush(self, directory: Path) -> None:
        """Appends to the file in `directory`, which may have been renamed since the last call."""
        with (directory / self._name).open("ab") as file:
            file.write(self._pending.getvalue())
        self._pending.seek(0)
        self._pending.truncate()

    def _add(self, event: Any) -> None:
        event.wall_time = time.time()
        self._records.write(event.SerializeToString())


def read_points(directory: Path, warn: Callable[[str], object] = log.warning) -> Points:
    """Returns the scalars at each logged iteration, in order. Raises InputError for a file that cannot be opened."""
    points: Points = {}
    for path in sorted(directory.glob(layout.EVENTS), key=lambda path: path.name.split(".")[-2]):
        for event in _events(path, warn):
            if event.HasField("session_log"):
                points = {step: scalars for step, scalars in points.items() if step < event.step}
            elif event.HasField("summary"):
                points[event.step] = {value.tag: value.simple_value for value in event.summary.value}
    return points


def training_seconds(points: Points) -> list[float]:
    """Returns for each point how long the iterations up to it took.

    The events' own clock is not used, because it goes on while a run waits to be resumed.
    """
    seconds, total, previous = [], 0.0, None
    for iteration, scalars in points.items():
        # The first window after a resume lacks the iterations between the last point and the checkpoint.
        count = scalars["time/iterations"] if previous is None else iteration - previous
        total += count * scalars["time/iteration_ms"] / 1000
        seconds.append(total)
        previous = iteration
    return seconds


def mean_timings(points: Points, last: int) -> dict[str, float]:
    """Averages the timings over the fewest logged windows that cover the `last` iterations."""
    windows = []
    covered = 0.0
    for scalars in reversed(points.values()):
        if covered >= last:
            break
        windows.append(scalars)
        covered += scalars["time/iterations"]
    if not windows:
        raise invalid("this run has logged no iteration yet.")

    def mean(tag: str) -> float:
        return sum(window[f"time/{tag}"] * window["time/iterations"] for window in windows) / covered

    means = {
        tag: mean(tag) for tag in ("iteration_ms", "learner_train_ms", "learner_wait_ms", "replay_ms", "collector_ms")
    }
    steps = windows[0]["time/steps_per_s"] * windows[0]["time/iteration_ms"]
    return {"iterations": int(covered), "steps_per_s": steps / means["iteration_ms"], **means}


def _events(path: Path, warn: Callable[[str], object]) -> Iterator[Any]:
    """A record is a length of 8 bytes and an event, each with a checksum of 4. A kill may cut the last one short."""
    try:
        data = path.read_bytes()
    except OSError:
        raise invalid(f"{path} cannot be read. Check that it is a file, and its rights.") from None

    def is_sound(start: int, end: int) -> bool:
        return bool(masked_crc32c(data[start:end]) == int.from_bytes(data[end : end + 4], "little"))

    at = skipped = 0
    while at + 12 <= len(data):
        end = at + 12 + int.from_bytes(data[at : at + 8], "little")
        has_length = is_sound(at, at + 8)
        if has_length and end + 4 <= len(data) and is_sound(at + 12, end):
            yield Event.FromString(data[at + 12 : end])
            at = end + 4
        elif has_length and end + 4 > len(data):
            break
        else:
            at, skipped = at + 1, skipped + 1
    if skipped:
        warn(f"{path} is damaged, so the metrics in {skipped:,} of its bytes are left out. The rest were read.")
