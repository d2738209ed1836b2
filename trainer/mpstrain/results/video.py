"""Records pictures as a video, on a machine that may have no display."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Generator, Iterator
from pathlib import Path

import imageio_ffmpeg
import numpy as np
from numpy.typing import NDArray

from mpstrain.config.keys import invalid
from mpstrain.env import Environment

_TRY_GL = "import mujoco; mujoco.GLContext(8, 8).make_current()"


def choose_gl() -> bool:
    """Sets MUJOCO_GL to a backend that works here. MuJoCo reads it once, when it is imported."""
    if "MUJOCO_GL" in os.environ or sys.platform != "linux":
        return True
    for backend in ("egl", "osmesa"):
        trial = subprocess.run(
            [sys.executable, "-c", _TRY_GL], env=os.environ | {"MUJOCO_GL": backend}, capture_output=True
        )
        if trial.returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return True
    return False


@contextlib.contextmanager
def named_drawing_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        hint = "" if "MUJOCO_GL" in os.environ else " MuJoCo needs EGL or OSMesa: `apt-get install libosmesa6`."
        raise invalid(f"the task could not draw: {error}.{hint}") from None


class Recorder:
    def __init__(self, path: Path, fps: float) -> None:
        if path.suffix != ".mp4" or not os.access(path.parent, os.W_OK):
            raise invalid(f"cannot write {path}. Name an .mp4 file in a folder that you can write.")
        self._path, self._fps = path, fps
        self._partial = path.with_suffix(".partial.mp4")
        self._encoder: Generator[None, bytes | None, None] | None = None

    def capture(self, environment: Environment) -> None:
        with named_drawing_errors():
            frame = environment.render()
        if frame is None:
            raise invalid("this task cannot draw. Give its Environment a render method, or drop --video.")
        self.add(frame.numpy(force=True))

    def add(self, frame: NDArray[np.uint8]) -> None:
        if self._encoder is None:
            size = frame.shape[1], frame.shape[0]
            self._encoder = imageio_ffmpeg.write_frames(
                str(self._partial), size, fps=self._fps, macro_block_size=2, ffmpeg_log_level="error"
            )
            self._encoder.send(None)
        self._encoder.send(frame.tobytes())

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._encoder:
            self._encoder.close()
        if failure is None:
            self._partial.replace(self._path)
        self._partial.unlink(missing_ok=True)
