"""What a task may ask of a simulator. Tasks are written against this alone."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# Per-world values of MjModel fields, by the field's name, with the worlds along the first axis.
Variations = Mapping[str, NDArray[np.float64]]


class Scene(NamedTuple):
    model: mujoco.MjModel
    substeps: int
    variations: Variations
    # Without it, `xpos` and `xquat` are one physics step old and mean nothing after `place`, and the fields
    # after them may be empty. That spares the simulator a pass.
    current_poses: bool
    # For a simulator that allocates ahead, in each world.
    max_contacts: int
    max_constraints: int


class State(NamedTuple):
    """MjData's fields as float32, with the worlds along the first axis. Read it before the next call.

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
    # Whether a CUDA graph can hold its steps.
    capturable = False
    # How often a world's step has lost contacts for lack of room. None where room never runs out.
    overflows: Tensor | None = None

    @abstractmethod
    def step(self, ctrl: Tensor, kick: Tensor | None = None) -> State:
        """One control step. `kick` is first added to the root's velocity in the plane."""

    @abstractmethod
    def place(self, mask: Tensor, qpos: Tensor, qvel: Tensor) -> State:
        """Starts the masked worlds afresh from these rows. The others are not disturbed."""

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def save(self) -> Tensor: ...

    @abstractmethod
    def restore(self, saved: Tensor) -> None: ...
