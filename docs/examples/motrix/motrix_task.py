"""A pendulum on Motrix that must swing up, with a motor too weak to lift it directly. An angle of 0 is upright.

Train it from this folder with `mpstrain train --task motrix_task:SwingUp --sim motrix`.
"""

import motrixsim
import numpy as np
import torch
from torch import Tensor

from mpstrain.env import Context, Environment, EnvSpec, Observation, Step

CONTROL_HZ = 20
SUBSTEPS = 4
EPISODE_STEPS = 200
MJCF = f"""
<mujoco>
  <option timestep="{1 / CONTROL_HZ / SUBSTEPS}"/>
  <worldbody>
    <body name="rod">
      <joint name="hinge" axis="0 1 0"/>
      <inertial pos="0 0 0.5" mass="1" diaginertia="0.083 0.083 0.001"/>
    </body>
  </worldbody>
  <actuator>
    <motor name="motor" joint="hinge"/>
  </actuator>
</mujoco>
"""


class SwingUp(Environment):
    spec = EnvSpec(obs_dim=3, action_low=[-2], action_high=[2], deployment={"control_hz": CONTROL_HZ})

    def __init__(self, context: Context) -> None:
        # Motrix runs on the host, so the results stay there. The trainer copies them to `context.device`.
        self.model = motrixsim.load_mjcf_str(MJCF)
        self.data = motrixsim.SceneData(self.model, batch=[context.num_envs])
        self.random = np.random.default_rng(context.seed)
        self.age = torch.zeros(context.num_envs)

    def reset(self, mask: Tensor) -> Observation:
        mask = mask.cpu()
        if count := int(mask.sum()):
            chosen = self.data[mask.numpy()]
            chosen.reset(self.model)
            chosen.set_dof_pos(self.random.uniform(-np.pi, np.pi, (count, 1)).astype(np.float32), self.model)
            self.age[mask] = 0
        return self._observe()

    def step(self, action: Tensor) -> Step:
        self.data.actuator_ctrls = action.numpy(force=True)
        for _ in range(SUBSTEPS):
            self.model.step(self.data)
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
        return torch.tensor(self.data.dof_pos[:, 0]), torch.tensor(self.data.dof_vel[:, 0])
