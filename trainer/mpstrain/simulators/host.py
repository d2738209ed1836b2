"""Runs MuJoCo on the host's threads. Results do not depend on the number of threads."""

import copy

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch, SimulationError
from torch import Tensor

from mpstrain.env import Context
from mpstrain.simulators.base import Scene, Simulator, State

_NOTHING, _POSES_AND_VELOCITIES = mujoco.mjtStage.mjSTAGE_NONE.value, mujoco.mjtStage.mjSTAGE_VEL.value
# From about this many degrees of freedom on, the sparse solver is the faster: 1.7 times with the G1's 35.
_SPARSE_FROM = 24


class HostSimulator(Simulator):
    def __init__(self, scene: Scene, context: Context) -> None:
        model = copy.copy(scene.model)
        # With its automatic reset on, MuJoCo would hide a world that blew up by putting it back at the start.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET
        if model.nv >= _SPARSE_FROM:
            model.opt.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE
        self._batch = Batch(model, context.num_envs, context.threads)
        self._substeps = scene.substeps
        self._stage = _POSES_AND_VELOCITIES if scene.current_poses else _NOTHING
        self._device = context.device
        for name, values in scene.variations.items():
            self._batch.expand(name)[:] = values
        if scene.variations:
            self._batch.set_const()
        left_out = () if scene.current_poses else ("xipos", "cvel", "subtree_com")
        self._left_out = dict.fromkeys(left_out, torch.empty(0))
        self._fields = {name: self._batch.bind(name) for name in State._fields if name not in left_out}
        self._qpos, self._qvel, self._ctrl = (self._batch.bind(name) for name in ("qpos", "qvel", "ctrl"))

    def step(self, ctrl: Tensor, kick: Tensor | None = None) -> State:
        batch = self._batch
        self._ctrl[:] = ctrl.numpy(force=True)
        if kick is not None:
            self._qvel[:, :2] += kick.numpy(force=True)
        try:
            batch.step(nstep=self._substeps, stage=self._stage)
        except SimulationError as error:
            # One world that blew up is the NaN guard's business, and no reason to lose the others.
            self._qpos[error.ids] = np.nan
        return self.state()

    def place(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> State:
        batch, worlds = self._batch, np.flatnonzero(mask.numpy(force=True))
        if worlds.size:
            batch.reset(worlds, stage=_NOTHING)
            self._qpos[worlds] = qpos.numpy(force=True)[worlds]
            self._qvel[worlds] = qvel.numpy(force=True)[worlds]
            if self._stage != _NOTHING:
                batch.forward(worlds, stage=self._stage)
        return self.state()

    def save(self) -> Tensor:
        return torch.tensor(self._batch.state)

    def restore(self, saved: Tensor) -> None:
        self._batch.state[:] = saved.numpy()

    def state(self) -> State:
        copies = {name: torch.from_numpy(field.astype(np.float32)) for name, field in self._fields.items()}
        return State(**{name: field.to(self._device) for name, field in copies.items()}, **self._left_out)
