"""Defines what a task may ask of a simulator. Tasks are written against this interface alone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# Variations map the name of an MjModel field to its values, with the worlds along the first axis.
Variations = Mapping[str, NDArray[np.float64]]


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


class Simulator(ABC):
    # This is true if a CUDA graph can hold the simulator's steps.
    capturable = False
    # This counts how often a world's step has lost contacts for lack of room. It is None where room never runs out.
    overflows: Tensor | None = None

    @abstractmethod
    def step(self, ctrl: Tensor, kick: Tensor | None = None) -> State:
        """Does one control step. `kick` is first added to the root's velocity in the plane."""

    @abstractmethod
    def place(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> State:
        """Starts the masked worlds afresh from these rows. The others are not disturbed."""

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def save(self) -> Tensor: ...

    @abstractmethod
    def restore(self, saved: Tensor) -> None: ...
