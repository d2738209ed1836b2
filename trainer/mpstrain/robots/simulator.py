"""Defines what a task may ask of a simulator, and runs MuJoCo on the host's threads behind that interface.

Its results do not depend on the number of threads. MuJoCo Warp is imported only for a run that chooses it.
"""

import copy
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch, SimulationError
from numpy.typing import NDArray
from torch import Tensor

from mpstrain.api.errors import InputError, Reason
from mpstrain.config.registry import SIMULATORS, find_simulator, one_of
from mpstrain.env import Context

# Variations map the name of an MjModel field to its values, with the worlds along the first axis.
Variations = Mapping[str, NDArray[np.float64]]

_NOTHING, _POSES_AND_VELOCITIES = mujoco.mjtStage.mjSTAGE_NONE.value, mujoco.mjtStage.mjSTAGE_VEL.value
# From about this many degrees of freedom on, the sparse solver is the faster: 1.7 times with the G1's 35.
_SPARSE_FROM = 24


class Scene(NamedTuple):
    model: mujoco.MjModel
    substeps: int
    variations: Variations
    # If this is false, `xpos` and `xquat` are one physics step old and mean nothing after `place`, and `xipos`, `cvel`
    # and `subtree_com` may be empty. That spares the simulator a pass.
    current_poses: bool
    # A simulator that allocates ahead makes room for this many in each world.
    max_contacts: int
    max_constraints: int


class State(NamedTuple):
    """Holds MjData's fields as float32, with the worlds along the first axis. Read it before the next call.

    Sensors are those of the last physics step.
    """

    qpos: Tensor
    qvel: Tensor
    xpos: Tensor
    xquat: Tensor
    xipos: Tensor
    cvel: Tensor
    subtree_com: Tensor
    sensordata: Tensor

    @staticmethod
    def of(qpos: Tensor, qvel: Tensor) -> "State":
        return State(qpos, qvel, *[qpos.new_empty(0)] * (len(State._fields) - 2))


class Simulator(ABC):
    # This is true if a CUDA graph can hold the simulator's steps.
    capturable = False
    # This counts how often a world's step has lost contacts for lack of room. It is None where room never runs out.
    overflows: Tensor | None = None

    @abstractmethod
    def step(self, ctrl: Tensor, kick: Tensor | None = None, force: Tensor | None = None) -> State:
        """Does one control step. `kick` is first added to the velocities, and `force` pulls at the base throughout."""

    @abstractmethod
    def place(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> State:
        """Starts the masked worlds afresh from these rows. The others are not disturbed."""

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def coordinates(self) -> State:
        """Returns a state that has only `qpos` and `qvel`, which costs next to nothing."""

    @abstractmethod
    def save(self) -> Tensor: ...

    @abstractmethod
    def restore(self, saved: Tensor) -> None: ...


def open_simulator(scene: Scene, context: Context) -> Simulator:
    entry = find_simulator(context.simulator)
    if entry.implementation is None:
        able = {name: other for name, other in SIMULATORS.items() if other.implementation}
        raise InputError(
            Reason.INVALID_TASK, f"the built-in robots cannot run on simulator {entry.name}. Use --sim {one_of(able)}."
        )
    try:
        implementation = pkgutil.resolve_name(entry.implementation)
    except ModuleNotFoundError as error:
        raise InputError(
            Reason.INVALID_TASK,
            f"simulator {entry.name} needs {error.name}, which is not installed. Install the {entry.name} extra.",
        ) from None
    simulator: Simulator = implementation(scene, context)
    return simulator


class HostSimulator(Simulator):
    def __init__(self, scene: Scene, context: Context) -> None:
        model = copy.copy(scene.model)
        # With its automatic reset on, MuJoCo would hide a world that blew up by putting it back at the start.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET
        if model.nv >= _SPARSE_FROM:
            model.opt.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE
        self._batch = Batch(model, context.num_envs, context.threads)
        self._substeps, self._base = scene.substeps, model.jnt_bodyid[0]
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

    def step(self, ctrl: Tensor, kick: Tensor | None = None, force: Tensor | None = None) -> State:
        batch = self._batch
        self._ctrl[:] = ctrl.numpy(force=True)
        if kick is not None:
            self._qvel += kick.numpy(force=True)
        if force is not None:
            batch.bind("xfrc_applied")[:, self._base, :3] = force.numpy(force=True)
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

    def coordinates(self) -> State:
        return State.of(*(torch.from_numpy(f.astype(np.float32)).to(self._device) for f in (self._qpos, self._qvel)))

    def save(self) -> Tensor:
        return torch.tensor(self._batch.state)

    def restore(self, saved: Tensor) -> None:
        self._batch.state[:] = saved.numpy()

    def state(self) -> State:
        copies = {name: torch.from_numpy(field.astype(np.float32)) for name, field in self._fields.items()}
        return State(**{name: field.to(self._device) for name, field in copies.items()}, **self._left_out)
