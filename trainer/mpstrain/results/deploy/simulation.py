"""Runs a controller against plain MuJoCo, under the conditions that a real robot may meet."""

import collections
import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mujoco
import numpy as np

from mpstrain.results.deploy.controller import Vector, base_axes, matrix
from mpstrain.robots import stance

PHYSICS_HZ = 500
# These bound the uniform noise of the gyro, the orientation, the joints' angles and their speeds, in rad and rad/s.
_NOISE = 0.2, 0.05, 0.01, 1.5
_PUSH_EVERY_S = 2
# A robot has fallen if it leans by more than this, or sinks below this share of its height at the start.
_MAX_TILT, _MIN_HEIGHT = math.radians(65), 0.35


class Client(Protocol):
    """Is a robot's controller. All of its vectors have the policy's order of joints."""

    kp: Vector
    kv: Vector
    # It holds the robot in this pose until the policy takes over.
    start_pose: Vector

    def step(self, command: Vector, gyro: Vector, orientation: Vector, angles: Vector, speeds: Vector) -> Vector: ...


@dataclass(frozen=True)
class Conditions:
    # A target reaches the motors this long after it is made.
    delay_ms: float = 10
    # None keeps the scene's.
    friction: float | None = None
    # This share of the robot's mass is added to its heaviest part.
    payload: float = 0
    # Each motor gives this share of the torque that it should.
    strength: float = 1
    # This is a factor on the noise of usual sensors.
    noise: float = 0
    # The base's velocity jumps by this many m/s in a random level direction.
    push: float = 0


class Limits(NamedTuple):
    # This is the largest share of its limit that any motor's torque reaches.
    torque_share: float
    torque_joint: str
    # This is the least distance of any joint from an end of its range, which is negative beyond it.
    joint_margin: float | None
    margin_joint: str | None


class Simulation:
    """Change `command` at any time. `data` holds the state, which may be set before the first step."""

    def __init__(
        self, client: Client, facts: Mapping[str, Any], model: mujoco.MjModel, conditions: Conditions, seed: int = 0
    ) -> None:
        self._client, self._facts, self._conditions = client, facts, conditions
        self.model = _varied(model, conditions)
        self.data, self._random = mujoco.MjData(self.model), np.random.default_rng(seed)
        self._joints = [model.joint(name).id for name in facts["joint_names"]]
        self.angles, self.speeds = model.jnt_qposadr[self._joints], model.jnt_dofadr[self._joints]
        self.command, self.targets = np.zeros(3), client.start_pose
        self._peak_torque, self._lowest, self._highest = (np.full(len(self._joints), v) for v in (0.0, np.inf, -np.inf))
        self.stand(client.start_pose)

    def stand(self, pose: Vector) -> None:
        """Puts the robot on the floor in this pose."""
        facts, data = self._facts, self.data
        data.qpos[:3] = 0, 0, facts["start_height"]
        mujoco.mju_mat2Quat(data.qpos[3:7], base_axes(facts).ravel())
        for name, position in facts.get("passive_joints", {}).items():
            data.joint(name).qpos = position
        lowest = []
        for angles in (facts["standing_pose"], pose):
            data.qpos[self.angles] = angles
            mujoco.mj_kinematics(self.model, data)
            lowest.append(min(stance.heights(self.model, data).values(), default=0))
        data.qpos[2] += lowest[0] - lowest[1]

    def steps(self) -> Iterator[float]:
        """Yields the time after each physics step, without end."""
        client, conditions, data = self._client, self._conditions, self.data
        limit, count = np.array(self._facts["torque_limit"]), 0
        on_their_way = collections.deque([data.qpos[self.angles]] * round(conditions.delay_ms * PHYSICS_HZ / 1000))
        next_push = round(PHYSICS_HZ * self._random.uniform(0.5, 1) * _PUSH_EVERY_S)
        while True:
            self.targets = client.step(self.command, *self._sensed())
            for _ in range(PHYSICS_HZ // self._facts["control_hz"]):
                if conditions.push and count == next_push:
                    direction = self._random.uniform(0, math.tau)
                    data.qvel[:2] += conditions.push * np.array([math.cos(direction), math.sin(direction)])
                    next_push += _PUSH_EVERY_S * PHYSICS_HZ
                on_their_way.append(self.targets)
                angles = data.qpos[self.angles]
                torque = client.kp * (on_their_way.popleft() - angles) - client.kv * data.qvel[self.speeds]
                torque = np.minimum(np.maximum(torque, -limit), limit)
                data.qfrc_applied[self.speeds] = conditions.strength * torque
                np.maximum(self._peak_torque, np.abs(torque), out=self._peak_torque)
                np.minimum(self._lowest, angles, out=self._lowest)
                np.maximum(self._highest, angles, out=self._highest)
                mujoco.mj_step(self.model, data)
                count += 1
                yield count / PHYSICS_HZ

    def limits(self) -> Limits:
        """Returns how near the motors and the joints have come to their limits so far."""
        names, shares = self._facts["joint_names"], self._peak_torque / self._facts["torque_limit"]
        (low, high), is_limited = self.model.jnt_range[self._joints].T, self.model.jnt_limited[self._joints]
        margins = np.where(is_limited, np.minimum(self._lowest - low, high - self._highest), np.inf)
        nearest = (float(margins.min()), names[margins.argmin()]) if is_limited.any() else (None, None)
        return Limits(float(shares.max()), names[shares.argmax()], *nearest)

    def has_fallen(self) -> bool:
        facts, qpos = self._facts, self.data.qpos
        up, at_start, center = matrix(qpos[3:7])[2], base_axes(facts)[2], facts.get("base_center", [0] * 3)
        has_sunk = qpos[2] + up @ center < _MIN_HEIGHT * (facts["start_height"] + at_start @ center)
        # When its numbers blow up, MuJoCo puts the robot back on its feet.
        has_blown_up = self.data.warning[mujoco.mjtWarning.mjWARN_BADQACC].number > 0
        return bool(has_blown_up or has_sunk or up @ at_start < math.cos(_MAX_TILT))

    def motion(self) -> Vector:
        """Returns the speed forward, the speed to the left and the rate of turn, in the base's frame."""
        facts, qvel, axes = self._facts, self.data.qvel, base_axes(self._facts)
        velocity = qvel[:3] @ matrix(self.data.qpos[3:7]) + np.cross(qvel[3:6], facts.get("base_center", [0] * 3))
        return np.append(axes[:2] @ velocity, axes[2] @ qvel[3:6])

    def _sensed(self) -> tuple[Vector, Vector, Vector, Vector]:
        qpos, qvel = self.data.qpos, self.data.qvel
        gyro, orientation, angles, speeds = qvel[3:6].copy(), qpos[3:7].copy(), qpos[self.angles], qvel[self.speeds]
        if self._conditions.noise:
            tilt = np.zeros(3)
            for values, most in zip((gyro, tilt, angles, speeds), _NOISE, strict=True):
                values += self._conditions.noise * self._random.uniform(-most, most, len(values))
            mujoco.mju_quatIntegrate(orientation, tilt, 1)
        return gyro, orientation, angles, speeds


def _varied(model: mujoco.MjModel, conditions: Conditions) -> mujoco.MjModel:
    model = copy.copy(model)
    if conditions.friction is not None:
        model.geom_friction[:, 0] = model.pair_friction[:, :2] = conditions.friction
    if conditions.payload:
        masses = model.body_mass * (model.body_weldid != 0)
        factor = 1 + conditions.payload * masses.sum() / masses.max()
        model.body_mass[masses.argmax()] *= factor
        model.body_inertia[masses.argmax()] *= factor
        mujoco.mj_setConst(model, mujoco.MjData(model))
    return model
