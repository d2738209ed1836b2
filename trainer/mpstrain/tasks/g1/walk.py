"""In `g1_walk_flat`, the robot follows a velocity command on flat ground, stepping in time with a gait clock."""

import math

import torch
from torch import Tensor

from mpstrain.contract.config.task_options import WalkOptions
from mpstrain.env import Context, Mirror, Observation, Step, Symmetry
from mpstrain.simulators.base import State
from mpstrain.tasks import rotations
from mpstrain.tasks.g1 import robot
from mpstrain.tasks.g1.base import G1, JOINT_COUNT

_EPISODE_STEPS = 20 * robot.CONTROL_HZ
_GAIT_HZ, _SWING_HEIGHT = 1.5, 0.09
_ANKLE_HEIGHT = 0.035
_MAX_TILT, _MIN_HEIGHT = math.radians(65), 0.3
_POSE_WEIGHTS = [0.01, 1, 5, 0.01, 5, 5] * 2 + [50] * (JOINT_COUNT - 12)
# Penalties start low, or an untrained robot would learn to fall early.
_PENALTY_SCALES, _SHORT_EPISODE, _LONG_EPISODE = (0.0625, 0.125), 150, 750

_VECTOR, _SPIN = Mirror([0, 1, 2], [1, -1, 1]), Mirror([0, 1, 2], [-1, 1, -1])
# Each entry has a name, a mirror, a scale, and the noise before scaling.
_OBSERVED = (
    ("base_angular_velocity", _SPIN, 0.25, 0),
    ("gravity", _VECTOR, 1, 0),
    ("joint_position_minus_standing_pose", robot.JOINT_MIRROR, 1, 0.01),
    ("joint_velocity", robot.JOINT_MIRROR, 0.05, 0.1),
    ("last_action", robot.JOINT_MIRROR, 1, 0),
    ("command_vx_vy_yaw_rate", Mirror([0, 1, 2], [1, -1, -1]), 1, 0),
    ("gait_phase_left_right", Mirror([1, 0], [1, 1]), 1, 0),
)


class Walk(G1):
    action_scale = 1.0
    observes_bodies = False

    def __init__(self, context: Context, options: WalkOptions) -> None:
        super().__init__(context, options, robot.build_model(options.model_file))
        mirrors = [mirror for _, mirror, _, _ in _OBSERVED]
        self.spec = self.describe(
            [(name, len(mirror.sign), scale) for name, mirror, scale, _ in _OBSERVED],
            critic_dim=101,
            symmetry=Symmetry(
                obs=Mirror.join(mirrors),
                action=robot.JOINT_MIRROR,
                critic_obs=Mirror.join([*mirrors, _VECTOR]),
            ),
            gait_hz=_GAIT_HZ,
            gait_phase="rises from -1 to 1 in a cycle; the foot swings while it is above 0",
        )
        self._scale = self.constant([scale for _, mirror, scale, _ in _OBSERVED for _ in mirror.sign])
        self._noise = self.constant([scale * noise for _, m, scale, noise in _OBSERVED for _ in m.sign])
        # These are gravity and velocity, as a robot that has just been placed sees them.
        self._at_rest = self.constant([[0, 0, -1], [0, 0, 0]])[:, None].expand(-1, self.num_envs, -1)
        self._feet = self.body_ids(robot.FEET)
        self._pose_weights = self.constant(_POSE_WEIGHTS)
        self._command_middle, self._command_reach = self.constant([[0.2, 0, 0], [0.8, 0.4, 0.8]])
        self.state |= {
            "command": self.zeros(3),
            "phase": self.zeros(2),
            "penalty_scale": self.constant(_PENALTY_SCALES[0]),
            "mean_length": self.constant(0),
        }

    def reset(self, mask: Tensor) -> Observation:
        position = self.zeros(3)
        position[:, 2] = robot.STANDING_HEIGHT
        facing = rotations.about_vertical(math.pi * self.uniform())
        qpos = torch.cat((position, facing, self.standing + 0.02 * self.uniform(JOINT_COUNT)), dim=1)
        command = self._command_middle + self._command_reach * self.uniform(3)
        command[:, :2] *= command[:, :2].norm(dim=1, keepdim=True) >= 0.2
        phase = self.uniform()
        physics = self.place(
            mask,
            qpos,
            self.zeros(6 + JOINT_COUNT),
            command=command,
            phase=torch.stack((phase, phase % 2 - 1), 1),
        )
        return self._observe(physics, *self._at_rest)

    def step(self, action: Tensor) -> Step:
        physics, action_change = self.actuate(action)
        state = self.state
        self.set_state(phase=(state["phase"] + (1 + 2 * _GAIT_HZ / robot.CONTROL_HZ)) % 2 - 1)
        quat = physics.qpos[:, 3:7]
        gravity, velocity = rotations.gravity(quat), rotations.rotate(rotations.inverse(quat), physics.qvel[:, :3])
        spin, command = physics.qvel[:, 3:6], state["command"]
        swing = _SWING_HEIGHT * (math.pi * state["phase"]).sin().clamp(min=0).square()
        lift = physics.xpos[:, :, 2].index_select(1, self._feet) - _ANKLE_HEIGHT
        foot_gravity = rotations.gravity(physics.xquat.index_select(1, self._feet))
        terms = {
            "velocity": ((velocity[:, :2] - command[:, :2]).square().sum(dim=1) / -0.25).exp(),
            "yaw_rate": ((spin[:, 2] - command[:, 2]).square() / -0.25).exp(),
            "foot_height": ((lift - swing).square().sum(dim=1) / -0.04).exp(),
            "alive": torch.ones_like(action_change),
            "sway": spin[:, :2].square().sum(dim=1),
            "tilt": gravity[:, :2].square().sum(dim=1),
            "action_rate": action_change,
            "foot_tilt": foot_gravity[..., :2].square().sum(dim=(1, 2)),
            "pose": ((physics.qpos[:, 7:] - self.standing).square() * self._pose_weights).sum(dim=1),
        }
        weights = torch.where(self.weights < 0, self.weights * state["penalty_scale"], self.weights)
        reward, metrics = self.reward(terms, weights)
        fell = (gravity[:, 2] > -math.cos(_MAX_TILT)) | (physics.qpos[:, 2] < _MIN_HEIGHT)
        timed_out = state["age"] >= _EPISODE_STEPS
        self._advance_curriculum(fell | timed_out)
        return Step(
            observation=self._observe(physics, gravity, velocity),
            reward=reward,
            terminated=fell,
            truncated=timed_out,
            metrics=metrics | {"curriculum/penalty_scale": state["penalty_scale"]},
        )

    def _advance_curriculum(self, ended: Tensor) -> None:
        state = self.state
        # This is a running mean over about as many episodes as there are worlds.
        length = state["mean_length"] + ((state["age"] - state["mean_length"]) * ended).mean()
        direction = (length > _LONG_EPISODE).float() - (length < _SHORT_EPISODE).float()
        scale = (state["penalty_scale"] * (1 + 0.001 * direction)).clamp(*_PENALTY_SCALES)
        self.set_state(mean_length=length, penalty_scale=scale)

    def _observe(self, physics: State, gravity: Tensor, velocity: Tensor) -> Observation:
        state = self.state
        joints = physics.qpos[:, 7:] - self.standing, physics.qvel[:, 6:], state["actions"][:, 0]
        clean = torch.cat((physics.qvel[:, 3:6], gravity, *joints, state["command"], state["phase"]), 1) * self._scale
        noisy = torch.addcmul(clean, self._noise, self.uniform(len(self._noise)))
        return Observation(noisy, torch.cat((clean, 2 * velocity), dim=1))
