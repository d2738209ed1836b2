"""Holds what a controller needs in order to follow a clip: the clips of a run, and where a pose puts each body."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
import safetensors

from mpstrain.config.keys import invalid
from mpstrain.config.task_options import CLIPS_COPY
from mpstrain.results.deploy.controller import Controller, Vector, matrix
from mpstrain.results.deploy.scene import load_scene
from mpstrain.robots.model_files import compile_spec
from mpstrain.robots.motion_command import ACTION_FROM_CLIP, unpack_motions
from mpstrain.run import layout


class Clip(NamedTuple):
    """Each part has a row for each control step. The joints are in the policy's order."""

    position: Vector
    orientation: Vector
    angles: Vector
    speeds: Vector

    def part(self, first: int, frames: int | None = None) -> "Clip":
        return Clip(*(rows[first:][:frames] for rows in self))

    def frame(self, number: int) -> "Clip":
        """The last frame lasts for ever."""
        return Clip(*(rows[min(number, len(rows) - 1)] for rows in self))


def is_tracking(facts: Mapping[str, Any]) -> bool:
    return "anchor" in facts


def acts_from_clip(facts: Mapping[str, Any]) -> bool:
    return bool(facts["joint_target"] == ACTION_FROM_CLIP)


def clips_of(run: Path | None, facts: Mapping[str, Any]) -> list[Clip]:
    """Returns none for a policy that follows no clips."""
    if not is_tracking(facts):
        return []
    motions = []
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        motions = unpack_motions((run / layout.INPUTS / CLIPS_COPY).read_bytes()) if run else []
    if not motions:
        raise invalid(
            f"a tracking policy needs its clips, and there is no sound {layout.INPUTS}/{CLIPS_COPY} beside this one. "
            "Give the whole run directory. A run of 0.1.0 lacks that file, and must be trained again."
        )
    trained = compile_spec(load_scene(facts, run=run))
    joints = [trained.joint(name).id for name in facts["joint_names"]]
    angles, speeds = trained.jnt_qposadr[joints], trained.jnt_dofadr[joints]
    return [
        Clip(motion.qpos[:, :3], motion.qpos[:, 3:7], motion.qpos[:, angles], motion.velocities(trained)[:, speeds])
        for motion in (motion.resampled(facts["control_hz"]) for motion in motions)
    ]


class Kinematics:
    def __init__(self, model: mujoco.MjModel, facts: Mapping[str, Any]) -> None:
        self._model, self._data = model, mujoco.MjData(model)
        joints = [model.joint(name).id for name in facts["joint_names"]]
        self._angles = model.jnt_qposadr[joints]
        anchor = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, facts["anchor"])
        if anchor < 0:
            raise invalid(f"the model needs the body {facts['anchor']}. Give another with --model.")
        self._bodies = [anchor, *model.jnt_bodyid[joints]]

    def of(self, position: Vector, orientation: Vector, angles: Vector) -> tuple[Vector, Vector]:
        """Returns the anchor's rotation, and the positions of the anchor and of each body that a motor moves."""
        data = self._data
        data.qpos[:3], data.qpos[3:7], data.qpos[self._angles] = position, orientation, angles
        mujoco.mj_kinematics(self._model, data)
        return matrix(data.xquat[self._bodies[0]]), data.xpos[self._bodies]

    def anchor_turns(self, frame: Clip, orientation: Vector, angles: Vector) -> tuple[Vector, Vector]:
        """Returns the anchor's rotation in this frame of a clip, and in the robot's pose."""
        return self.of(*frame[:3])[0], self.of(frame.position, orientation, angles)[0]


def heading(rotation: Vector) -> Vector:
    """Returns only the rotation's turn about the vertical."""
    half = np.arctan2(rotation[1, 0], rotation[0, 0]) / 2
    return matrix(np.array([np.cos(half), 0, 0, np.sin(half)]))


class Tracker(Controller):
    """Follows a clip from `policy.onnx` and `policy.json`. The robot must start by facing as the clip does."""

    def __init__(self, policy: Path, model: mujoco.MjModel, clip: Clip) -> None:
        super().__init__(policy)
        self._clip, self._kinematics = clip, Kinematics(model, self.facts)

    def goal(self, command: Vector, orientation: Vector, angles: Vector) -> tuple[dict[str, Vector], Vector]:
        frame = self._clip.frame(self._steps)
        wanted, found = self._kinematics.anchor_turns(frame, orientation, angles)
        terms = {
            "reference_joint_position": frame.angles,
            "reference_joint_velocity": frame.speeds,
            "reference_anchor_x_and_y_axes_in_anchor_frame": (wanted.T @ found)[:2].ravel(),
        }
        return terms, frame.angles if acts_from_clip(self.facts) else self.start_pose
