"""A pendulum on Drake that must swing up, with a motor too weak to lift it directly. An angle of 0 is upright.

Train it from this folder with `mpstrain train --task drake_task:SwingUp --sim drake`.
"""

import numpy as np
import torch
from pydrake.multibody.plant import MultibodyPlant
from pydrake.multibody.tree import RevoluteJoint, SpatialInertia
from pydrake.systems.analysis import Simulator
from torch import Tensor

from mpstrain.env import Context, Environment, EnvSpec, Observation, Step

CONTROL_HZ = 20
SUBSTEPS = 4
EPISODE_STEPS = 200


def make_plant() -> MultibodyPlant:
    plant = MultibodyPlant(time_step=1 / CONTROL_HZ / SUBSTEPS)
    rod = plant.AddRigidBody("rod", SpatialInertia.ThinRodWithMassAboutEnd(mass=1, length=1, unit_vector=[0, 0, 1]))
    hinge = plant.AddJoint(RevoluteJoint("hinge", plant.world_frame(), rod.body_frame(), axis=[0, 1, 0]))
    plant.AddJointActuator("motor", hinge)
    plant.Finalize()
    return plant


class SwingUp(Environment):
    spec = EnvSpec(obs_dim=3, action_low=[-2], action_high=[2], deployment={"control_hz": CONTROL_HZ})

    def __init__(self, context: Context) -> None:
        # Drake runs on the host, so the results stay there. The trainer copies them to `context.device`.
        self.plant = make_plant()
        # Drake has no batches. The environments share the plant, and each has a simulator with a state of its own.
        self.simulators = [Simulator(self.plant) for _ in range(context.num_envs)]
        self.random = np.random.default_rng(context.seed)
        self.age = torch.zeros(context.num_envs)

    def reset(self, mask: Tensor) -> Observation:
        for index in np.flatnonzero(mask.numpy(force=True)):
            simulator = self.simulators[index]
            state = simulator.get_mutable_context()
            state.SetTime(0)
            self.plant.SetPositionsAndVelocities(state, [self.random.uniform(-np.pi, np.pi), 0])
            simulator.Initialize()
            self.age[index] = 0
        return self._observe()

    def step(self, action: Tensor) -> Step:
        for simulator, torque, age in zip(self.simulators, action.tolist(), self.age.tolist(), strict=True):
            self.plant.get_actuation_input_port().FixValue(simulator.get_mutable_context(), torque)
            simulator.AdvanceTo((age + 1) / CONTROL_HZ)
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
        states = [self.plant.GetPositionsAndVelocities(simulator.get_context()) for simulator in self.simulators]
        angle, speed = torch.from_numpy(np.array(states, np.float32)).unbind(dim=1)
        return angle, speed
