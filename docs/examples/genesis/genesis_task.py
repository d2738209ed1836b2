"""A pendulum on Genesis that must swing up, with a motor too weak to lift it directly. An angle of 0 is upright.

Train it from this folder with `mpstrain train --task genesis_task:SwingUp --sim genesis`.
"""

import math

import genesis as gs
import torch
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
        # Genesis takes no index of a GPU. `--sim genesis` has made the learner's GPU the first that this process sees.
        on_gpu = "genesis_device_id" in context.simulator_options
        gs.init(backend=gs.cuda if on_gpu else gs.cpu, logging_level="warning")
        self.scene = gs.Scene(
            sim_options=gs.options.SimOptions(dt=1 / CONTROL_HZ, substeps=SUBSTEPS),
            # A lone rod touches nothing, and the kernels for contacts take long to compile.
            rigid_options=gs.options.RigidOptions(enable_collision=False, disable_constraint=True),
        )
        # Genesis would otherwise add a motor's inertia to the hinge.
        self.rod = self.scene.add_entity(gs.morphs.MJCF(file=MJCF, default_armature=None))
        self.scene.build(n_envs=context.num_envs)
        self.age = torch.zeros(context.num_envs, device=context.device)

    def reset(self, mask: Tensor) -> Observation:
        angle, speed = self._angle_and_speed()
        angle = torch.where(mask, math.pi * (2 * torch.rand_like(angle) - 1), angle)
        self.rod.set_dofs_position(angle[:, None], zero_velocity=False)
        self.rod.set_dofs_velocity(speed.masked_fill(mask, 0)[:, None])
        self.age.masked_fill_(mask, 0)
        return self._observe()

    def step(self, action: Tensor) -> Step:
        self.rod.control_dofs_force(action)
        self.scene.step()
        self.age += 1
        angle, speed = self._angle_and_speed()
        from_upright = torch.atan2(angle.sin(), angle.cos())
        return Step(
            observation=self._observe(),
            reward=-from_upright.square() - 0.1 * speed.square(),
            terminated=torch.zeros_like(self.age, dtype=torch.bool),
            truncated=self.age >= EPISODE_STEPS,
        )

    def close(self) -> None:
        gs.destroy()

    def _observe(self) -> Observation:
        angle, speed = self._angle_and_speed()
        return Observation(torch.stack((angle.cos(), angle.sin(), speed), dim=1))

    def _angle_and_speed(self) -> tuple[Tensor, Tensor]:
        return self.rod.get_dofs_position()[:, 0], self.rod.get_dofs_velocity()[:, 0]
