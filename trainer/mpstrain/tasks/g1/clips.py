"""Reads motion clips in UniLab's layout and in holosoma's, and brings them to the control rate."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.tasks.g1 import robot

Floats = NDArray[np.float64]

MAX_BYTES = 2**30
MAX_SECONDS = 3600
# A clip's bodies may lie this far from where its joint angles put the G1's.
_MAX_MISFIT_M = 0.05


class Clip(NamedTuple):
    """Frames lie along the first axis. The bodies that were asked for lie along the second, with the root first."""

    joint_pos: Floats
    joint_vel: Floats
    body_pos_w: Floats
    # Quaternions are in the order w, x, y, z.
    body_quat_w: Floats
    # This is the velocity of each body's centre of mass.
    body_lin_vel_w: Floats
    body_ang_vel_w: Floats


class _Unusable(Exception):
    pass


def read_clip(path: str, model: mujoco.MjModel, bodies: Sequence[str]) -> Clip:
    try:
        arrays = _arrays(Path(path).expanduser())
        clip = _select(arrays, model, bodies)
        _check_robot(clip, model, bodies)
        return _resample(clip, arrays["fps"])
    except _Unusable as error:
        raise InputError(Reason.INVALID_TASK, f"the clip {path} {error}") from None


def generate_clip(model: mujoco.MjModel, bodies: Sequence[str]) -> Clip:
    """Generates two slow squats, with the arms swinging and the feet staying where they stand."""
    data, ids = mujoco.MjData(model), [model.body(name).id for name in bodies]
    reach = {"hip_pitch": -0.35, "knee": 0.6, "ankle_pitch": -0.25, "shoulder_pitch": -0.9}
    direction = np.array([next((a for word, a in reach.items() if word in name), 0) for name in robot.JOINTS])
    foot, poses = model.body(robot.FEET[0]).id, list[Floats]()
    for depth in np.sin(np.linspace(0, 2 * np.pi, 6 * robot.CONTROL_HZ)) ** 2:
        data.qpos = 0, 0, robot.STANDING_HEIGHT, 1, 0, 0, 0, *(robot.STANDING_POSE + depth * direction)
        mujoco.mj_kinematics(model, data)
        if not poses:
            planted = data.xpos[foot].copy()
        data.qpos[:3] += planted - data.xpos[foot]
        poses.append(data.qpos.copy())
    frames = []
    for qpos, rate in zip(poses, np.gradient(poses, 1 / robot.CONTROL_HZ, axis=0), strict=True):
        data.qpos, data.qvel = qpos, (*rate[:3], 0, 0, 0, *rate[7:])
        mujoco.mj_forward(model, data)
        twists = np.zeros((len(ids), 6))
        for body, twist in zip(ids, twists, strict=True):
            mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_BODY, body, twist, 0)
        frames.append((qpos[7:], rate[7:], data.xpos[ids], data.xquat[ids], twists[:, 3:], twists[:, :3]))
    return Clip(*map(np.array, zip(*frames, strict=True)))


def _arrays(path: Path) -> dict[str, Any]:
    needed = ("fps", *Clip._fields)
    try:
        with zipfile.ZipFile(path) as archive:
            if (size := sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
                raise _Unusable(f"unpacks to {size:,} bytes, over the limit of {MAX_BYTES:,}. Split it.")
        with np.load(path, allow_pickle=False) as file:
            if missing := [name for name in needed if name not in file]:
                raise _Unusable(f"lacks {', '.join(missing)}. A clip needs {', '.join(needed)}.")
            names = {key: list(file[key].astype(str)) for key in ("joint_names", "body_names") if key in file}
            return names | {name: file[name].astype(np.float64) for name in needed}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise _Unusable(f"cannot be read ({error}). It must be an NPZ file of plain arrays.") from None


def _select(arrays: dict[str, Any], model: mujoco.MjModel, bodies: Sequence[str]) -> Clip:
    joint_names = arrays.get("joint_names", robot.JOINTS)
    body_names = arrays.get("body_names", [model.body(i).name for i in range(model.nbody)])
    if absent := [n for n in robot.JOINTS if n not in joint_names] + [n for n in bodies if n not in body_names]:
        raise _Unusable(f"has no {absent[0]}, so it is for another robot. Retarget it to the 29-joint G1.")
    frames, count = len(np.atleast_1d(arrays["joint_pos"])), len(joint_names)
    # holosoma puts the root's 7 positions and 6 velocities before the joints'.
    widths = {"joint_pos": (count, count + 7), "joint_vel": (count, count + 6)}
    selected = []
    for name in Clip._fields:
        array = arrays[name]
        body_shape = (frames, len(body_names), 4 if name == "body_quat_w" else 3)
        shapes = [(frames, width) for width in widths[name]] if name in widths else [body_shape]
        if array.shape not in shapes:
            raise _Unusable(
                f"has {name} of shape {array.shape}, where the G1 needs {' or '.join(map(str, shapes))}. "
                "Is it for another robot? With joint_names and body_names, it may have more columns."
            )
        if not np.isfinite(array).all():
            raise _Unusable(f"has NaN or infinity in {name}. Cut those frames.")
        if name in widths:
            selected.append(array[:, -count:][:, [joint_names.index(joint) for joint in robot.JOINTS]])
        else:
            selected.append(array[:, [body_names.index(body) for body in bodies]])
    if frames < 2:
        raise _Unusable(f"has {frames} frames, and needs at least 2.")
    return Clip(*selected)


def _check_robot(clip: Clip, model: mujoco.MjModel, bodies: Sequence[str]) -> None:
    data, ids = mujoco.MjData(model), [model.body(name).id for name in bodies]
    for frame in np.linspace(0, len(clip.joint_pos) - 1, 5, dtype=int):
        data.qpos = *clip.body_pos_w[frame, 0], *clip.body_quat_w[frame, 0], *clip.joint_pos[frame]
        mujoco.mj_kinematics(model, data)
        misfit = np.linalg.norm(data.xpos[ids] - clip.body_pos_w[frame], axis=1)
        if misfit.max() > _MAX_MISFIT_M:
            raise _Unusable(
                f"puts {bodies[misfit.argmax()]} {misfit.max():.2f} m from where its joint angles put the G1's. "
                "It is for another robot, has its columns in another order, or has x, y, z, w quaternions."
            )


def _resample(clip: Clip, fps: Floats) -> Clip:
    if fps.size != 1 or not 1 <= fps.item() <= 10000:
        raise _Unusable(f"has fps={fps!s:.40}. It must be one number from 1 to 10000.")
    last = len(clip.joint_pos) - 1
    if not 1 / robot.CONTROL_HZ <= (seconds := last / fps.item()) <= MAX_SECONDS:
        raise _Unusable(f"lasts {seconds:g} s. It must last from one control step to {MAX_SECONDS} s.")
    at = np.arange(int(seconds * robot.CONTROL_HZ + 1e-6) + 1) * (fps.item() / robot.CONTROL_HZ)
    before = np.minimum(at.astype(int), last - 1)
    resampled = {}
    for name, array in clip._asdict().items():
        start, end = array[before], array[before + 1]
        if name == "body_quat_w":
            # q and -q are one rotation, and blending across such a flip would pass through zero.
            end = np.where((start * end).sum(-1, keepdims=True) < 0, -end, end)
        resampled[name] = start + (at - before).reshape(-1, *[1] * (array.ndim - 1)) * (end - start)
    resampled["body_quat_w"] /= np.linalg.norm(resampled["body_quat_w"], axis=-1, keepdims=True)
    return Clip(**resampled)
