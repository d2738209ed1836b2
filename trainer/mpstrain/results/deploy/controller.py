"""Runs an exported walking policy as a robot would, from `policy.onnx` and `policy.json` alone.

This file imports nothing of mpstrain, so that you can copy it for a robot that has no controller of its own.
"""

import collections
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

Vector = NDArray[np.float64]


class Controller:
    """Turns what a robot senses into target angles for its joints. Call `step` at the policy's `control_hz`."""

    def __init__(self, policy: Path) -> None:
        self.facts: dict[str, Any] = json.loads(policy.with_suffix(".json").read_bytes())
        self.kp, self.kv, self.start_pose = (np.array(self.facts[name]) for name in ("kp", "kv", "standing_pose"))
        self._network, self._axes = open_network(policy), base_axes(self.facts)
        self._action = np.zeros(len(self.facts["joint_names"]))
        self._history: collections.deque[Vector] = collections.deque(maxlen=self.facts["history"])
        self._steps = 0

    def step(self, command: Vector, gyro: Vector, orientation: Vector, angles: Vector, speeds: Vector) -> Vector:
        """The gyro and the orientation, a quaternion with w first, are those of `base_body`."""
        facts = self.facts
        wanted, pose = self.goal(command, orientation, angles)
        sensed = wanted | {
            "base_angular_velocity": self._axes @ gyro,
            "gravity": self._axes @ -matrix(orientation)[2],
            "joint_position_minus_standing_pose": angles - self.start_pose,
            "joint_velocity": speeds,
            "last_action": self._action,
        }
        observation = np.concatenate([term["scale"] * sensed[term["name"]] for term in facts["observation"]])
        self._history.extendleft([observation] * (1 if self._history else facts["history"]))
        inputs = np.concatenate(self._history, dtype=np.float32)[None]
        self._action = self._network.run(None, {"observation": inputs})[0][0]
        self._steps += 1
        targets: Vector = pose + facts["action_scale"] * self._action
        return targets

    def goal(self, command: Vector, orientation: Vector, angles: Vector) -> tuple[dict[str, Vector], Vector]:
        """Returns the terms that tell the policy what to do, and the pose from which its action counts."""
        facts = self.facts
        command = outside_dead_band(command, facts)
        cycles = self._steps * facts["gait_hz"] / facts["control_hz"]
        shows_clock = command.any() or not facts["gait_phase_is_0_at_a_zero_command"]
        terms = {
            "command_vx_vy_yaw_rate": command,
            "gait_clock": shows_clock * np.array([np.sin(2 * np.pi * cycles), np.cos(2 * np.pi * cycles)]),
            "gait_phase_left_right": shows_clock * (2 * ((cycles + np.array(facts["gait_offsets"])) % 1) - 1),
        }
        return terms, self.start_pose


def open_network(file: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file.read_bytes(), options)


def base_axes(facts: Mapping[str, Any]) -> Vector:
    """Returns forward, left and up as rows, in the frame of `base_body`."""
    return np.array(facts.get("base_axes", np.eye(3)))


def outside_dead_band(command: Vector, facts: Mapping[str, Any]) -> Vector:
    """A joystick never gives exactly zero, so a small command means to stand."""
    return command if np.linalg.norm(command) >= facts.get("command_dead_band", 0) else np.zeros(3)


def matrix(quaternion: Vector) -> Vector:
    w, x, y, z = quaternion.tolist()
    halved: Vector = np.array(
        [
            [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
            [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
            [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
        ]
    )
    return 2 * halved
