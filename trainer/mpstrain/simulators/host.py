"""MuJoCo on the host's threads. Results do not depend on their number."""

import copy

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch, SimulationError
from torch import Tensor

from mpstrain.env import Context
from mpstrain.simulators.base import Simulator, State, Variations

_POSES_AND_VELOCITIES = mujoco.mjtStage.mjSTAGE_VEL.value


class HostSimulator(Simulator):
    def __init__(self, model: mujoco.MjModel, substeps: int, variations: Variations, context: Context) -> None:
        model = copy.copy(model)
        # Left on, MuJoCo would hide a world that blew up by putting it back at the start.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET
        self._batch = Batch(model, context.num_envs, context.threads, persistent=True)
        self._substeps = substeps
        self._device = context.device
        for name, values in variations.items():
            self._batch.expand(name)[:] = values
        if variations:
            self._batch.set_const()
        self._fields = [self._batch.bind(name) for name in State._fields]

    def step(self, ctrl: Tensor, kick: Tensor | None = None) -> State:
        batch = self._batch
        batch.ctrl[:] = ctrl.numpy(force=True)
        if kick is not None:
            batch.qvel[:, :2] += kick.numpy(force=True)
        try:
            batch.step(nstep=self._substeps, stage=_POSES_AND_VELOCITIES)
        except SimulationError as error:
            # One world that blew up is the NaN guard's business, and no reason to lose the others.
            batch.qpos[error.ids] = np.nan
        return self._state()

    def place(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> State:
        batch, worlds = self._batch, np.flatnonzero(mask.numpy(force=True))
        if worlds.size:
            batch.reset(worlds, stage=mujoco.mjtStage.mjSTAGE_NONE.value)
            batch.qpos[worlds] = qpos.numpy(force=True)[worlds]
            batch.qvel[worlds] = qvel.numpy(force=True)[worlds]
            batch.forward(worlds, stage=_POSES_AND_VELOCITIES)
        return self._state()

    def save(self) -> Tensor:
        return torch.tensor(self._batch.state)

    def restore(self, saved: Tensor) -> None:
        self._batch.state[:] = saved.numpy()

    def _state(self) -> State:
        return State(*(torch.from_numpy(field.astype(np.float32)).to(self._device) for field in self._fields))
