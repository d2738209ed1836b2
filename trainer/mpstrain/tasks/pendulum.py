"""Implements Gymnasium's Pendulum-v1, batched in torch, so that it runs on any device."""

import math

import torch
from torch import Tensor

from mpstrain.env import Context, EnvSpec, Mirror, Observation, Step, Symmetry
from mpstrain.episodic import Episodic

_DT, _GRAVITY, _MAX_SPEED, _MAX_TORQUE, _STEPS = 0.05, 10.0, 8.0, 2.0, 200


class Pendulum(Episodic):
    spec = EnvSpec(
        obs_dim=3,
        action_low=[-_MAX_TORQUE],
        action_high=[_MAX_TORQUE],
        symmetry=Symmetry(obs=Mirror([0, 1, 2], [1, -1, -1]), action=Mirror([0], [-1])),
        deployment={
            "control_hz": 1 / _DT,
            "observation": [{"name": name, "size": 1} for name in ("cos_angle", "sin_angle", "speed")],
        },
    )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.state |= {"angle": self.zeros(), "speed": self.zeros()}
        self._never = self.zeros().bool()

    def reset(self, mask: Tensor) -> Observation:
        self.restart(mask, angle=math.pi * self.uniform(), speed=self.uniform())
        return self._observe()

    def step(self, action: Tensor) -> Step:
        self.tick()
        angle, speed, torque = self.state["angle"], self.state["speed"], action[:, 0]
        off_top = (angle + math.pi) % math.tau - math.pi
        cost = off_top.square() + 0.1 * speed.square() + 0.001 * torque.square()
        speed = (speed + (1.5 * _GRAVITY * angle.sin() + 3 * torque) * _DT).clamp(-_MAX_SPEED, _MAX_SPEED)
        self.set_state(angle=angle + speed * _DT, speed=speed)
        timed_out = self.state["age"] >= _STEPS
        return Step(observation=self._observe(), reward=-cost, terminated=self._never, truncated=timed_out)

    def render(self) -> Tensor:
        angle = float(self.state["angle"][0])
        axis = torch.linspace(-1.25, 1.25, 256)
        x, y = axis[None, :], -axis[:, None]
        along = (y * math.cos(angle) - x * math.sin(angle)).clamp(0, 1)
        on_rod = torch.hypot(x + along * math.sin(angle), y - along * math.cos(angle)) < 0.08
        return torch.where(on_rod[..., None], torch.tensor([204, 77, 77]), 255).to(torch.uint8)

    def _observe(self) -> Observation:
        angle = self.state["angle"]
        return Observation(torch.stack((angle.cos(), angle.sin(), self.state["speed"]), dim=1))
