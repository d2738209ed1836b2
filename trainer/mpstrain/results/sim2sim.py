"""Runs an exported walking policy as a robot would, from `policy.onnx` and `policy.json` alone.

This file imports nothing of mpstrain, so that you can copy it. To go to a real robot, keep `Controller`, and put the
robot's sensors and motors in the place of `simulate`.
"""

import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import onnxruntime
from numpy.typing import NDArray

Vector = NDArray[np.float64]

PHYSICS_HZ = 500


class Controller:
    """Turns what a robot senses into target angles for its joints. Call `step` at the policy's `control_hz`."""

    def __init__(self, policy: Path) -> None:
        self.facts: dict[str, Any] = json.loads(policy.with_suffix(".json").read_bytes())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._network = onnxruntime.InferenceSession(policy.read_bytes(), options)
        self._action = np.zeros(len(self.facts["joint_names"]))
        self._history: collections.deque[Vector] = collections.deque(maxlen=self.facts["history"])
        self._seconds = 0.0
        self.targets: Vector = np.array(self.facts["standing_pose"])

    def step(self, command: Vector, gyro: Vector, gravity: Vector, angles: Vector, speeds: Vector) -> Vector:
        """`gravity` is the unit vector that points down. It and the gyro are in the frame of `base_body`."""
        facts, axes = self.facts, base_axes(self.facts)
        command = outside_dead_band(command, facts)
        cycles = self._seconds * facts["gait_hz"]
        shows_clock = command.any() or not facts["gait_phase_is_0_at_a_zero_command"]
        sensed = {
            "base_angular_velocity": axes @ gyro,
            "gravity": axes @ gravity,
            "joint_position_minus_standing_pose": angles - facts["standing_pose"],
            "joint_velocity": speeds,
            "last_action": self._action,
            "command_vx_vy_yaw_rate": command,
            "gait_clock": shows_clock * np.array([np.sin(2 * np.pi * cycles), np.cos(2 * np.pi * cycles)]),
            "gait_phase_left_right": shows_clock * (2 * ((cycles + np.array(facts["gait_offsets"])) % 1) - 1),
        }
        observation = np.concatenate([term["scale"] * sensed[term["name"]] for term in facts["observation"]])
        self._history.extendleft([observation] * (1 if self._history else facts["history"]))
        inputs = np.concatenate(self._history, dtype=np.float32)[None]
        self._action = self._network.run(None, {"observation": inputs})[0][0]
        self._seconds += 1 / facts["control_hz"]
        targets: Vector = facts["standing_pose"] + facts["action_scale"] * self._action
        self.targets = targets
        return targets


def base_axes(facts: dict[str, Any]) -> Vector:
    """Returns forward, left and up as rows, in the frame of `base_body`."""
    return np.array(facts.get("base_axes", np.eye(3)))


def outside_dead_band(command: Vector, facts: dict[str, Any]) -> Vector:
    """A joystick never gives exactly zero, so a small command means to stand."""
    return command if np.linalg.norm(command) >= facts.get("command_dead_band", 0) else np.zeros(3)


def simulate(controller: Controller, model: mujoco.MjModel, command: Vector, delay_s: float) -> Iterator[mujoco.MjData]:
    """Yields the state after each physics step, without end. A target reaches the motors `delay_s` after it is made."""
    facts, data = controller.facts, mujoco.MjData(model)
    kp, kv, limit, target = (np.array(facts[name]) for name in ("kp", "kv", "torque_limit", "standing_pose"))
    joints = [model.joint(name).id for name in facts["joint_names"]]
    angles, speeds = model.jnt_qposadr[joints], model.jnt_dofadr[joints]
    data.qpos[:3], data.qpos[angles] = (0, 0, facts["start_height"]), target
    mujoco.mju_mat2Quat(data.qpos[3:7], base_axes(facts).ravel())
    for name, position in facts.get("passive_joints", {}).items():
        data.joint(name).qpos = position
    on_their_way = collections.deque([target] * round(delay_s * PHYSICS_HZ))
    while True:
        gravity = -rotation_of_base(data)[2]
        target = controller.step(command, data.qvel[3:6], gravity, data.qpos[angles], data.qvel[speeds])
        for _ in range(PHYSICS_HZ // facts["control_hz"]):
            on_their_way.append(target)
            torque = kp * (on_their_way.popleft() - data.qpos[angles]) - kv * data.qvel[speeds]
            data.qfrc_applied[speeds] = torque.clip(-limit, limit)
            mujoco.mj_step(model, data)
            yield data


def rotation_of_base(data: mujoco.MjData) -> Vector:
    matrix = np.zeros(9)
    mujoco.mju_quat2Mat(matrix, data.qpos[3:7])
    return matrix.reshape(3, 3)
