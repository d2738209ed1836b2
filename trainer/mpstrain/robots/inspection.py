"""Tries each of a task's terms before there is a simulator, to learn its size and what it reads."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mpstrain.api.errors import MpstrainError
from mpstrain.robots import sensors
from mpstrain.robots.events import Models
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import CONTROL_HZ, refusal
from mpstrain.robots.simulator import State
from mpstrain.robots.terms import Change, Command, Event, Measure, Observed, Reward, Term, Termination, Variable
from mpstrain.robots.world import World

_JOINTS_AND_BASE = {"qpos", "qvel"}


class Inspection(NamedTuple):
    # This gives the width of each observed term.
    sizes: Mapping[str, int]
    # A simulator spares itself a pass if no term needs the bodies' velocities, or more than the joints at a reset.
    needs_current_poses: bool
    needs_sensors: bool
    has_forces: bool


class _WatchedState:
    """Stands in for a simulator's state, with the robot standing, and notes which fields are read."""

    def __init__(self, robot_model: RobotModel, worlds: int, device: torch.device) -> None:
        data = robot_model.standing()
        fields = {name: torch.tensor(getattr(data, name), dtype=torch.float32) for name in State._fields}
        fields["sensordata"] = torch.zeros(sensors.MAX_WIDTH)
        self._fields = {name: field.to(device).expand(worlds, *field.shape).clone() for name, field in fields.items()}
        self.read: set[str] = set()

    def __getattr__(self, name: str) -> Tensor:
        self.read.add(name)
        return self._fields[name]


def inspect_terms(
    terms: Sequence[Term], robot_model: RobotModel, flags: Tensor, look: Callable[[State], World]
) -> Inspection:
    """`flags` has one entry for each environment, and `look` makes a world of a simulator's state."""
    sizes, read, observed, has_forces = {}, set(), set(), False
    watched = _WatchedState(robot_model, len(flags), flags.device)
    for term in terms:
        watched.read = set()
        world = look(cast(State, watched))
        if isinstance(term, Reward | Measure):
            world.terminated = world.truncated = flags
        value = _try(term, world)
        if isinstance(term, Event):
            _check_change(term, value, world, terms)
            has_forces |= value.base_force is not None
        else:
            _check(term, value, len(flags))
        if isinstance(term, Event | Command) and watched.read - _JOINTS_AND_BASE:
            raise refusal(
                f"the term {term.name} reads a body, a contact or a torque, which an event or a command cannot. "
                "Keep that in a Variable, and read it from there."
            )
        _refuse_edits(term, world, watched._fields)
        read |= watched.read
        if isinstance(term, Observed):
            sizes[term.name] = value.shape[1]
            observed |= watched.read
    return Inspection(sizes, "cvel" in read or bool(observed - _JOINTS_AND_BASE), "sensordata" in read, has_forces)


def _try(term: Term, world: World | Models) -> Any:
    try:
        return term.function(world, **term.parameters)
    except MpstrainError as error:
        raise refusal(f"the term {term.name} cannot be computed: {error.message}") from None
    except Exception:
        raise refusal(f"the term {term.name} raised an error.\n{traceback.format_exc().strip()}") from None


def _refuse_edits(term: Term, world: World, physics: Mapping[str, Tensor]) -> None:
    """Tries the term again, now that the world holds all that it reads, and sees whether torch counts a change."""

    def versions() -> dict[str, tuple[int, int]]:
        # A variable may compute its next value in place.
        state = {name: row for name, row in world.state.items() if not isinstance(term, Variable) or name != term.name}
        constants = {str(key): tensor for key, tensor in world._constants._made.items()}
        held = {**physics, **state, **constants, **world._computed, **vars(world)}
        return {name: (id(value), value._version) for name, value in held.items() if isinstance(value, Tensor)}

    before = versions()
    _try(term, world)
    if edited := [name for name, now in versions().items() if before.get(name, now) != now]:
        raise refusal(
            f"the term {term.name} changes the world's {edited[-1].replace(' ', '_')} in place, which would corrupt "
            "the other terms. Make a new tensor: write `x.abs()` for `x.abs_()`, and `x = x + 1` for `x += 1`."
        )


def _check(term: Term, value: object, worlds: int) -> None:
    shape = tuple(value.shape) if isinstance(value, Tensor) else None
    if isinstance(term, Observed):
        is_right, needed = shape is not None and len(shape) == 2 and shape[0] == worlds, f"a tensor ({worlds}, size)"
    elif isinstance(term, Variable | Command):
        is_right, needed = shape == (worlds, term.size), f"a tensor ({worlds}, {term.size})"
    elif isinstance(term, Termination):
        is_right = isinstance(value, Tensor) and shape == (worlds,) and value.dtype == torch.bool
        needed = f"a bool tensor ({worlds},)"
    else:
        is_right, needed = shape == (worlds,), f"a tensor ({worlds},), as `.sum(dim=1)` makes of rows"
    if not is_right:
        found = f"{value.dtype} {shape}" if isinstance(value, Tensor) else f"{value!r:.80}"
        raise refusal(f"the term {term.name} gave {found} for {worlds} environments. It must give {needed}.")


def _check_change(event: Event, change: object, world: World, terms: Sequence[Term]) -> None:
    if not isinstance(change, Change):
        raise refusal(f"the event {event.name} gave {change!r:.80}. It must give a Change.")
    joints, parts = len(world.standing_pose), change._asdict()
    widths = dict.fromkeys(parts, 3) | {"base_turn": 4, "joint_position": joints, "joint_velocity": joints}
    variables = {term.name: term.size for term in terms if isinstance(term, Variable)}
    given = [(name, value, variables.get(name)) for name, value in (parts.pop("variables") or {}).items()]
    given += [(name, value, widths[name]) for name, value in parts.items() if value is not None]
    for name, value, width in given:
        if width is None:
            raise refusal(f"the event {event.name} sets {name}, which is no Variable of the task. Add one.")
        if not isinstance(value, Tensor) or value.shape != (len(world.action), width):
            found = tuple(value.shape) if isinstance(value, Tensor) else f"{value!r:.80}"
            raise refusal(f"the event {event.name} gave {name} as {found}. Give a tensor {len(world.action), width}.")
    if event.when != "reset" and (moved := [name for name in Change._fields[:3] if parts[name] is not None]):
        raise refusal(f"the event {event.name} changes {moved[0]}, which only a reset can. Change a velocity instead.")


def check_timing(terms: Sequence[Term]) -> None:
    step = 1 / CONTROL_HZ
    for term in terms:
        if isinstance(term, Event):
            is_timed = term.when == "interval" and isinstance(term.seconds, int | float) and term.seconds >= step
            if not (is_timed or (term.when in ("start", "reset") and term.seconds is None)):
                raise refusal(
                    f'the event {term.name} cannot come at {term.when!r:.80} with seconds={term.seconds}. Use "start", '
                    f'"reset", or "interval" with seconds={step} or more.'
                )
        elif isinstance(term, Command) and term.seconds is not None:
            is_a_range = np.shape(term.seconds) == (2,) and step <= term.seconds[0] <= term.seconds[1] < math.inf
            if not is_a_range:
                raise refusal(f"the command {term.name} has seconds={term.seconds}. Give (low, high), from {step} on.")


def run_start_events(events: Sequence[Event], models: Models) -> dict[str, NDArray[np.float64]]:
    """Returns the fields that they have changed."""
    for event in events:
        if _try(event, models) is not None:
            raise refusal(f"the event {event.name} gave a result. At the start, an event edits the Models in place.")
        if broken := [name for name, values in models._fields.items() if not np.isfinite(values).all()]:
            raise refusal(f"the event {event.name} put NaN or infinity into {broken[0]}. Mend it.")
    return models._fields
