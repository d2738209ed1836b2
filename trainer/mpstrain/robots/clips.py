"""Finds and reads motion clips, says what is wrong with them, and computes where each body is and how it moves.

A file's own bodies and velocities are never used, because in many published clips they contradict the poses. Each
finding goes on from the words "the clip PATH".
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
import torch

from mpstrain.api.errors import InputError, Reason
from mpstrain.robots import clip_layouts, ground, rotations
from mpstrain.robots.clip_layouts import Floats, Found, Motion, joint_names, sample_frames
from mpstrain.robots.clip_tables import MAX_BYTES, TABLES, Unusable

MAX_SECONDS = 3600
_USUAL_FPS, _SHORTEST_SECONDS = 30.0, 0.02
_LFS_POINTER = b"version https://git-lfs"
_CONVERT_PICKLE = (
    "python -c \"import numpy, pickle, sys; d = pickle.load(open(sys.argv[1], 'rb')); "
    "numpy.savez(sys.argv[2], **{k: d[k] for k in ('fps', 'root_pos', 'root_rot', 'dof_pos')})\" clip.pkl clip.npz"
)

_PICKLES = (".pkl", ".pickle")
_NO_CLIP = re.compile(
    r"(?i)^(readme|licen[cs]e|notes?|notice)\b|^~\$|\.(md|pdf|html|py|sh|ya?ml|png|jpe?g|gif|mp4|db|ini)$"
)

_FRAMES_CHECKED, _FRAMES_JUDGED = 300, 20
# A foot that slides counts as much as one that floats by the way that it makes in this time. The second is in metres.
_SLIDING_S, _MAX_MISFIT = 0.1, 0.15
# These are in metres, radians and seconds.
_MAX_DEPTH, _MAX_CLEARANCE, _MAX_OVERREACH, _MAX_JOINT_SPEED, _MAX_BASE_SPEED = 0.08, 0.1, 0.1, 50.0, 15.0
_FAULTY_DEPTH, _FAULTY_OVERREACH = 0.25, 0.5


class _Finding(NamedTuple):
    text: str
    is_fault: bool = True


def list_files(given: str | Sequence[str], *, lenient: bool = False) -> list[Path]:
    """`lenient` takes only a folder's .npz and .csv files."""
    paths = [Path(name).expanduser() for name in ([given] if isinstance(given, str) else given)]
    return [file for path in paths for file in (_clips_in(path, lenient) if path.is_dir() else [path])]


def _clips_in(folder: Path, lenient: bool) -> list[Path]:
    """Takes each file that may be a clip, so that one which cannot be read is refused and not passed over."""
    shown = sorted(path for path in folder.rglob("*") if not any(map(_is_hidden, path.relative_to(folder).parts)))
    converted = {path.with_suffix(suffix) for path in shown if path.suffix == ".npz" for suffix in _PICKLES}
    found = [path for path in shown if path.is_file() and path not in converted and not _NO_CLIP.search(path.name)]
    if lenient:
        found = [path for path in found if path.suffix.lower() in (".npz", ".csv")]
    if not found:
        raise InputError(Reason.INVALID_TASK, f"the folder {folder} holds no clip. Name one that has clips.")
    return found


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


class Clip(NamedTuple):
    motion: Motion
    layout: str
    # Each of these goes on from the words "the clip PATH". With a fault, the robot would learn something else than is
    # meant. A warning is about a moment that it cannot follow closely, and a note about something that does no harm.
    faults: list[str]
    warnings: list[str]
    notes: list[str]


def read_clip(path: Path, model: mujoco.MjModel, fps: float | None = None, order: str | None = None) -> Clip:
    """`fps` and the quaternion's `order` are for a file that does not give them. Raises InputError."""
    try:
        if model.nq != model.njnt + 6:
            raise Unusable("cannot be followed by a robot that has a ball joint. Replace that with hinges.")
        found = _read(path, model)
        rate = _rate(found.fps, fps)
        motion = _checked(_in_order(found, found.orders[0]), rate)
        if len(found.orders) > 1:
            order = order or _likely_order(found, model, rate)
            motion = _checked(_in_order(found, order), rate)
            found = found._replace(layout=f"{found.layout}, and the quaternion as {', '.join(order)}")
    except Unusable as error:
        raise InputError(Reason.INVALID_TASK, f"the clip {path} {error}") from None
    notes = stored_velocities(motion, model, found.base_twist)
    checks = _floor(motion, model), _upside_down(motion, model), _limits(motion, model), _jumps(motion, model)
    findings = [finding for finding in (_about_the_rate(found.fps, fps), *checks) if finding]
    faults, warnings = ([text for text, is_fault in findings if is_fault == wanted] for wanted in (True, False))
    return Clip(motion, found.layout, faults, warnings, notes)


def _read(path: Path, model: mujoco.MjModel) -> Found:
    try:
        with path.open("rb") as file:
            beginning, size = file.read(len(_LFS_POINTER)), path.stat().st_size
    except OSError as error:
        raise Unusable(f"cannot be read: {error.strerror}.") from None
    if size > MAX_BYTES:
        raise Unusable(f"has {size:,} bytes, over the limit of {MAX_BYTES:,}. Split it.")
    if beginning == _LFS_POINTER:
        raise Unusable("is only a Git LFS pointer. Run `git lfs pull` in its repository.")
    if path.suffix.lower() in _PICKLES:
        raise Unusable(
            "is a pickle, which mpstrain never opens, because that runs any code in it. "
            f"If it is GMR's and you trust it, convert it: {_CONVERT_PICKLE}"
        )
    return (clip_layouts.read_rows if path.suffix.lower() in TABLES else clip_layouts.read_npz)(path, model)


def _rate(stored: Floats | None, given: float | None) -> float:
    if stored is None:
        return given or _USUAL_FPS
    if stored.size != 1 or not 1 <= stored.item() <= 10000:
        raise Unusable(f"has fps={stored!s:.40}. It must be one number from 1 to 10000.")
    return float(stored.item())


def _about_the_rate(stored: Floats | None, given: float | None) -> _Finding | None:
    if stored is None:
        hint = f"LAFAN1's is {_USUAL_FPS:g}, and BONES-SEED's 120"
        return None if given else _Finding(f"gives no frame rate. Set env.motion_fps; {hint}.")
    if given and given != stored.item():
        return _Finding(f"gives its own frame rate, {stored.item():g}, so {given:g} is not used.", is_fault=False)
    return None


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


def stored_velocities(motion: Motion, model: mujoco.MjModel, base_twist: Floats | None) -> list[str]:
    if base_twist is None:
        return []
    qvel = motion.velocities(model)
    for quat, row in zip(motion.qpos[:, 3:7], qvel, strict=True):
        mujoco.mju_rotVecQuat(row[3:6], row[3:6].copy(), quat)
    # The file may give the velocity of the base's centre of mass, which lies a little off its origin.
    allowed = 0.05 + 0.25 * np.linalg.norm(qvel[:, :6], axis=1).mean()
    if np.linalg.norm(base_twist - qvel[:, :6], axis=1).mean() <= allowed:
        return []
    return ["has velocities that contradict its poses. They are not used: mpstrain computes its own."]


def _parts(qpos: Floats, model: mujoco.MjModel) -> tuple[Floats, Floats]:
    """Returns each frame's height of each part that can touch the floor, and that part's level place."""
    data, floor, parts = mujoco.MjData(model), model.geom(ground.FLOOR).id, ground.colliders(model)
    heights, places = [], []
    for data.qpos in qpos:
        mujoco.mj_kinematics(model, data)
        heights.append([mujoco.mj_geomDistance(model, data, floor, part, 1000, None) for part in parts])
        places.append(data.geom_xpos[parts, :2])
    return np.array(heights), np.array(places)


def _in_order(found: Found, order: str) -> Floats:
    return np.hstack((found.qpos[:, :3], clip_layouts.w_first(found.qpos[:, 3:7], order), found.qpos[:, 7:]))


def _likely_order(found: Found, model: mujoco.MjModel, fps: float) -> str:
    """Read in the wrong order, a robot floats, sinks, stands on its head, or slides on the part that it stands on."""
    frames = sample_frames(len(found.qpos) - 1, _FRAMES_JUDGED)

    def misfit(order: str) -> float:
        motion = _checked(_in_order(found, order), fps)
        (heights, places), (_, next_places) = (_parts(motion.qpos[at], model) for at in (frames, frames + 1))
        lowest = np.arange(len(frames)), heights.argmin(axis=1)
        sliding = np.linalg.norm((next_places - places)[lowest], axis=1) * fps
        return float(
            np.abs(heights[lowest]).mean() + _SLIDING_S * np.median(sliding) + bool(_upside_down(motion, model))
        )

    usual, other = found.orders
    as_usual, as_other = misfit(usual), misfit(other)
    return other if as_other < min(0.7 * as_usual - 0.001, _MAX_MISFIT) else usual


def _floor(motion: Motion, model: mujoco.MjModel) -> _Finding | None:
    frames = sample_frames(len(motion.qpos), _FRAMES_CHECKED)
    heights = _parts(motion.qpos[frames], model)[0].min(axis=1)
    lowest, when = min(heights), frames[np.argmin(heights)] / motion.fps
    if lowest < -_MAX_DEPTH:
        text = f"lies {-100 * lowest:.0f} cm in the floor at {when:.1f} s, where no robot can follow. Raise it."
        return _Finding(text, is_fault=lowest < -_FAULTY_DEPTH or np.median(heights) < -_MAX_DEPTH)
    if lowest > _MAX_CLEARANCE:
        return _Finding(f"never comes within {100 * lowest:.0f} cm of the floor. Lower it, or give it in metres.")
    return None


def _upside_down(motion: Motion, model: mujoco.MjModel) -> _Finding | None:
    downs, upright = (rotations.gravity(torch.tensor(qpos[..., 3:7])) for qpos in (motion.qpos, model.qpos0))
    if (downs @ upright < -0.5).double().mean() > 0.9:
        return _Finding("is upside down throughout. Check the order of its quaternion's numbers.")
    return None


def _limits(motion: Motion, model: mujoco.MjModel) -> _Finding | None:
    angles, (low, high) = motion.qpos[:, 7:], model.jnt_range[1:].T
    overreach = (np.maximum(low - angles, angles - high) * model.jnt_limited[1:]).max(axis=0)
    if overreach.max() > _MAX_OVERREACH:
        return _Finding(
            f"takes {joint_names(model)[overreach.argmax()]} {overreach.max():.2f} rad past its limit. "
            "Check that it is in radians, and the order of its joints.",
            is_fault=overreach.max() > _FAULTY_OVERREACH,
        )
    return None


def _jumps(motion: Motion, model: mujoco.MjModel) -> _Finding | None:
    speeds = np.abs(np.diff(motion.qpos, axis=0)) * motion.fps
    excess = np.column_stack((speeds[:, :3].max(axis=1) / _MAX_BASE_SPEED, speeds[:, 7:] / _MAX_JOINT_SPEED))
    if excess.max() > 1:
        frame, column = divmod(int(excess.argmax()), excess.shape[1])
        part = ["the root", *joint_names(model)][column]
        text = f"has a jump of {part} at {frame / motion.fps:.1f} s. Cut it there, or check its frame rate."
        return _Finding(text, is_fault=False)
    return None


class Frames(NamedTuple):
    """Frames lie along the first axis, and bodies along the second. All but qpos and qvel are in the world's frame."""

    qpos: Floats
    qvel: Floats
    position: Floats
    quat: Floats
    # This is the velocity of each body's centre of mass.
    velocity: Floats
    spin: Floats


def compute_frames(motion: Motion, model: mujoco.MjModel, bodies: Sequence[int], fps: float) -> Frames:
    motion, data, ids = motion.resampled(fps), mujoco.MjData(model), np.array(bodies)
    qvel, base = motion.velocities(model), model.jnt_bodyid[0]
    position, quat, twist, lever = (np.zeros((len(qvel), len(ids), width)) for width in (3, 4, 6, 3))
    for frame in range(len(qvel)):
        data.qpos, data.qvel = motion.qpos[frame], qvel[frame]
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_comVel):
            stage(model, data)
        position[frame], quat[frame], twist[frame] = data.xpos[ids], data.xquat[ids], data.cvel[ids]
        # MuJoCo gives each velocity at the whole robot's centre of mass.
        lever[frame] = data.xipos[ids] - data.subtree_com[base]
    spin = twist[..., :3]
    return Frames(motion.qpos, qvel, position, quat, twist[..., 3:] + np.cross(spin, lever), spin)
