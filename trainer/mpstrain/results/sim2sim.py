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
        """`gravity` is the unit vector that points down. It, the gyro and the command are in the base's frame."""
        facts = self.facts
        command = outside_dead_band(command, facts)
        cycles = self._seconds * facts["gait_hz"]
        shows_clock = command.any() or not facts["gait_phase_is_0_at_a_zero_command"]
        sensed = {
            "base_angular_velocity": gyro,
            "gravity": gravity,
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


def outside_dead_band(command: Vector, facts: dict[str, Any]) -> Vector:
    """A joystick never gives exactly zero, so a small command means to stand."""
    return command if np.linalg.norm(command) >= facts.get("command_dead_band", 0) else np.zeros(3)


def build_scene(robot: mujoco.MjSpec, facts: dict[str, Any]) -> mujoco.MjModel:
    """Puts the robot's own model on a floor, with no actuators, and with only the joints that the policy moves."""
    robot.option.timestep = 1 / PHYSICS_HZ
    for element in (*robot.actuators, *robot.sensors, *robot.keys):
        robot.delete(element)
    for joint in list(robot.joints):
        if joint.name in facts["joint_names"]:
            joint.armature = facts["armature"][facts["joint_names"].index(joint.name)]
        elif joint.type != mujoco.mjtJoint.mjJNT_FREE:
            robot.delete(joint)
    if not any(geom.type == mujoco.mjtGeom.mjGEOM_PLANE for geom in robot.geoms):
        floor = robot.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1), priority=1)
        floor.contype, floor.conaffinity, floor.condim, floor.friction[0] = 1, 1, 3, facts["floor_friction"]
    return robot.compile()


def simulate(controller: Controller, model: mujoco.MjModel, command: Vector, delay_s: float) -> Iterator[mujoco.MjData]:
    """Yields the state after each physics step, without end. A target reaches the motors `delay_s` after it is made."""
    facts, data = controller.facts, mujoco.MjData(model)
    kp, kv, limit, target = (np.array(facts[name]) for name in ("kp", "kv", "torque_limit", "standing_pose"))
    data.qpos = 0, 0, facts["start_height"], 1, 0, 0, 0, *target
    on_their_way = collections.deque([target] * round(delay_s * PHYSICS_HZ))
    while True:
        gravity = -rotation_of_base(data)[2]
        target = controller.step(command, data.qvel[3:6], gravity, data.qpos[7:], data.qvel[6:])
        for _ in range(PHYSICS_HZ // facts["control_hz"]):
            on_their_way.append(target)
            torque = kp * (on_their_way.popleft() - data.qpos[7:]) - kv * data.qvel[6:]
            data.qfrc_applied[6:] = torque.clip(-limit, limit)
            mujoco.mj_step(model, data)
            yield data


def rotation_of_base(data: mujoco.MjData) -> Vector:
    matrix = np.zeros(9)
    mujoco.mju_quat2Mat(matrix, data.qpos[3:7])
    return matrix.reshape(3, 3)
