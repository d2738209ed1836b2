"""Tries each of a task's terms once, before it has a simulator, to learn the term's size and what it reads."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import mujoco
import torch
from torch import Tensor

from mpstrain.contract.report.errors import MpstrainError
from mpstrain.robots.rig import Rig
from mpstrain.robots.robot import refusal
from mpstrain.robots.terms import Measure, Observed, Term, Termination, Variable
from mpstrain.robots.world import World
from mpstrain.simulators.base import State


class Survey(NamedTuple):
    # This gives the width of each observed term.
    sizes: Mapping[str, int]
    # A simulator spares itself a pass if no term needs the bodies' velocities, or more than the joints at a reset.
    needs_current_poses: bool
    needs_contacts: bool


class _WatchedState:
    """Stands in for a simulator's state, with the robot standing, and notes which fields are read."""

    def __init__(self, rig: Rig, worlds: int, device: torch.device) -> None:
        data = mujoco.MjData(rig.model)
        data.qpos = 0, 0, rig.standing_height, 1, 0, 0, 0, *rig.standing_pose
        mujoco.mj_forward(rig.model, data)
        fields = {name: torch.tensor(getattr(data, name), dtype=torch.float32) for name in State._fields}
        fields["sensordata"] = torch.zeros(1 + len(rig.feet) + len(rig.robot.hands))
        self._fields = {name: field.to(device).expand(worlds, *field.shape) for name, field in fields.items()}
        self.read: set[str] = set()

    def __getattr__(self, name: str) -> Tensor:
        self.read.add(name)
        return self._fields[name]


def survey(terms: Sequence[Term], rig: Rig, flags: Tensor, look: Callable[[State], World]) -> Survey:
    """`flags` has one entry for each environment, and `look` makes a world of a simulator's state."""
    sizes, read, observed = {}, set(), set()
    watched = _WatchedState(rig, len(flags), flags.device)
    for term in terms:
        watched.read = set()
        world = look(cast(State, watched))
        if isinstance(term, Measure):
            world.terminated = world.truncated = flags
        value = _try(term, world)
        _check(term, value, len(flags))
        read |= watched.read
        if isinstance(term, Observed):
            sizes[term.name] = value.shape[1]
            observed |= watched.read
    return Survey(sizes, "cvel" in read or bool(observed - {"qpos", "qvel"}), "sensordata" in read)


def _try(term: Term, world: World) -> Tensor:
    try:
        return term.function(world, **term.parameters)
    except MpstrainError as error:
        raise refusal(f"the term {term.name} cannot be computed: {error.message}") from None
    except Exception:
        raise refusal(f"the term {term.name} raised an error.\n{traceback.format_exc().strip()}") from None


def _check(term: Term, value: object, worlds: int) -> None:
    shape = tuple(value.shape) if isinstance(value, Tensor) else None
    if isinstance(term, Observed):
        is_right, needed = shape is not None and len(shape) == 2 and shape[0] == worlds, f"a tensor ({worlds}, size)"
    elif isinstance(term, Variable):
        is_right, needed = shape == (worlds, term.size), f"a tensor ({worlds}, {term.size})"
    elif isinstance(term, Termination):
        is_right = isinstance(value, Tensor) and shape == (worlds,) and value.dtype == torch.bool
        needed = f"a bool tensor ({worlds},)"
    else:
        is_right, needed = shape == (worlds,), f"a tensor ({worlds},), as `.sum(dim=1)` makes of rows"
    if not is_right:
        found = f"{value.dtype} {shape}" if isinstance(value, Tensor) else f"{value!r:.80}"
        raise refusal(f"the term {term.name} gave {found} for {worlds} environments. It must give {needed}.")
