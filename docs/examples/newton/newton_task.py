"""A pendulum on Newton that must swing up, with a motor too weak to lift it directly. An angle of 0 is upright.

Train it from this folder with `mpstrain train --task newton_task:SwingUp --sim newton`.
"""

import math

import newton
import torch
import warp as wp
from torch import Tensor

from mpstrain.env import Context, Environment, EnvSpec, Observation, Step

CONTROL_HZ = 20
SUBSTEPS = 4
EPISODE_STEPS = 200
MJCF = """
<mujoco>
  <worldbody>
    <body name="rod">
      <joint name="hinge" axis="0 1 0"/>
      <inertial pos="0 0 0.5" mass="1" diaginertia="0.083 0.083 0.001"/>
    </body>
  </worldbody>
</mujoco>
"""


class SwingUp(Environment):
    spec = EnvSpec(obs_dim=3, action_low=[-2], action_high=[2], deployment={"control_hz": CONTROL_HZ})

    def __init__(self, context: Context) -> None:
        pendulum, scene = newton.ModelBuilder(), newton.ModelBuilder()
        pendulum.add_mjcf(MJCF)
        scene.replicate(pendulum, context.num_envs)
        # `--sim newton` gives this option, and has made the same device Warp's current one.
        model = scene.finalize(device=context.simulator_options["newton_device"])
        self.solver = newton.solvers.SolverFeatherstone(model, angular_damping=0.0)
        self.state, self.next_state, self.control = model.state(), model.state(), model.control()
        self.age = torch.zeros(context.num_envs, device=context.device)

    def reset(self, mask: Tensor) -> Observation:
        angle, speed = self._angle_and_speed()
        angle.copy_(torch.where(mask, math.pi * (2 * torch.rand_like(angle) - 1), angle))
        speed.masked_fill_(mask, 0)
        self.age.masked_fill_(mask, 0)
        return self._observe()

    def step(self, action: Tensor) -> Step:
        wp.to_torch(self.control.joint_f).copy_(action[:, 0])
        for _ in range(SUBSTEPS):
            self.state.clear_forces()
            self.solver.step(self.state, self.next_state, self.control, None, 1 / CONTROL_HZ / SUBSTEPS)
            self.state, self.next_state = self.next_state, self.state
        self.age += 1
        angle, speed = self._angle_and_speed()
        from_upright = torch.atan2(angle.sin(), angle.cos())
        return Step(
            observation=self._observe(),
            reward=-from_upright.square() - 0.1 * speed.square(),
            terminated=torch.zeros_like(self.age, dtype=torch.bool),
            truncated=self.age >= EPISODE_STEPS,
        )

    def _observe(self) -> Observation:
        angle, speed = self._angle_and_speed()
        return Observation(torch.stack((angle.cos(), angle.sin(), speed), dim=1))

    def _angle_and_speed(self) -> tuple[Tensor, Tensor]:
        """Returns views of Newton's own arrays, so that writing to them changes the simulation."""
        return wp.to_torch(self.state.joint_q), wp.to_torch(self.state.joint_qd)
