"""Reads a clip from a file, and says what it found there."""

from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np

from mpstrain.clips import layouts, review
from mpstrain.clips.motion import Floats, Motion, Unusable
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason

MAX_SECONDS = 3600
_USUAL_FPS, _SHORTEST_SECONDS = 30.0, 0.02
_LFS_POINTER = b"version https://git-lfs"
_CONVERT_PICKLE = (
    "python -c \"import numpy, pickle, sys; d = pickle.load(open(sys.argv[1], 'rb')); "
    "numpy.savez(sys.argv[2], **{k: d[k] for k in ('fps', 'root_pos', 'root_rot', 'dof_pos')})\" clip.pkl clip.npz"
)


class Clip(NamedTuple):
    motion: Motion
    layout: str
    # Each of these goes on from the words "the clip PATH". A note is about something that does no harm.
    warnings: list[str]
    notes: list[str]


def read_clip(path: Path, model: mujoco.MjModel, fps: float | None = None) -> Clip:
    """`fps` is for a file that gives no frame rate. Raises InputError."""
    try:
        found = _read(path, model)
        rate, warnings = _rate(found.fps, fps)
        motion = _checked(found.qpos, rate)
    except Unusable as error:
        raise InputError(Reason.INVALID_TASK, f"the clip {path} {error}") from None
    notes = review.stored_velocities(motion, model, found.base_twist)
    return Clip(motion, found.layout, warnings + review.warnings(motion, model), notes)


def _read(path: Path, model: mujoco.MjModel) -> layouts.Found:
    try:
        with path.open("rb") as file:
            beginning = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise Unusable(f"cannot be read: {error.strerror}.") from None
    if beginning == _LFS_POINTER:
        raise Unusable("is only a Git LFS pointer. Run `git lfs pull` in its repository.")
    if path.suffix.lower() in (".pkl", ".pickle"):
        raise Unusable(
            "is a pickle, which mpstrain never opens, because that runs any code in it. "
            f"If it is GMR's and you trust it, convert it: {_CONVERT_PICKLE}"
        )
    return layouts.read_csv(path, model) if path.suffix.lower() == ".csv" else layouts.read_npz(path, model)


def _rate(stored: Floats | None, given: float | None) -> tuple[float, list[str]]:
    if stored is None:
        guess = f"gives no frame rate, so {_USUAL_FPS:g} is assumed. Set env.motion_fps to confirm or change that."
        return (given, []) if given else (_USUAL_FPS, [guess])
    if stored.size != 1 or not 1 <= stored.item() <= 10000:
        raise Unusable(f"has fps={stored!s:.40}. It must be one number from 1 to 10000.")
    rate = float(stored.item())
    return rate, [f"gives its own frame rate, {rate:g}, so {given:g} is not used."] if given and given != rate else []


def _checked(qpos: Floats, fps: float) -> Motion:
    if not (finite := np.isfinite(qpos).all(axis=1)).all():
        raise Unusable(f"has NaN or infinity in frame {finite.argmin()}. Cut those frames.")
    lengths = np.linalg.norm(qpos[:, 3:7], axis=1, keepdims=True)
    if (wrong := np.flatnonzero(np.abs(lengths - 1) > 0.1)).size:
        raise Unusable(f"has no unit quaternion as the root's rotation in frame {wrong[0]}. Check its columns.")
    motion = Motion(np.hstack((qpos[:, :3], qpos[:, 3:7] / lengths, qpos[:, 7:])), fps)
    if not _SHORTEST_SECONDS <= motion.seconds <= MAX_SECONDS:
        raise Unusable(f"lasts {max(motion.seconds, 0):g} s. It must last from one control step to {MAX_SECONDS} s.")
    return motion
