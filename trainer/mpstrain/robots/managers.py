"""Turns a task's terms into its observations and its reward.

Each term is first tried, before there is a simulator, to learn its size and what it reads.
"""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import mujoco
import torch
from torch import Tensor

from mpstrain.api.errors import MpstrainError
from mpstrain.env import Mirror, Observation, Symmetry
from mpstrain.episodic import Episodic
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import CONTROL_HZ, refusal
from mpstrain.robots.simulator import State
from mpstrain.robots.terms import Measure, Observed, Reward, Term, Termination, Variable
from mpstrain.robots.world import World

_VECTOR, _ROTATION = Mirror([0, 1, 2], [1, -1, 1]), Mirror([0, 1, 2], [-1, 1, -1])

# Penalties grow while episodes last over the larger share of their time limit, and shrink under the smaller.
_SHORT_EPISODE, _LONG_EPISODE, _GROWTH = 0.15, 0.75, 0.001


class Inspection(NamedTuple):
    # This gives the width of each observed term.
    sizes: Mapping[str, int]
    # A simulator spares itself a pass if no term needs the bodies' velocities, or more than the joints at a reset.
    needs_current_poses: bool
    needs_contacts: bool


class _WatchedState:
    """Stands in for a simulator's state, with the robot standing, and notes which fields are read."""

    def __init__(self, robot_model: RobotModel, worlds: int, device: torch.device) -> None:
        data = mujoco.MjData(robot_model.model)
        data.qpos = 0, 0, robot_model.standing_height, 1, 0, 0, 0, *robot_model.standing_pose
        mujoco.mj_forward(robot_model.model, data)
        fields = {name: torch.tensor(getattr(data, name), dtype=torch.float32) for name in State._fields}
        fields["sensordata"] = torch.zeros(1 + len(robot_model.feet) + len(robot_model.robot.hands))
        self._fields = {name: field.to(device).expand(worlds, *field.shape).clone() for name, field in fields.items()}
        self.read: set[str] = set()

    def __getattr__(self, name: str) -> Tensor:
        self.read.add(name)
        return self._fields[name]


def inspect_terms(
    terms: Sequence[Term], robot_model: RobotModel, flags: Tensor, look: Callable[[State], World]
) -> Inspection:
    """`flags` has one entry for each environment, and `look` makes a world of a simulator's state."""
    sizes, read, observed = {}, set(), set()
    watched = _WatchedState(robot_model, len(flags), flags.device)
    for term in terms:
        watched.read = set()
        world = look(cast(State, watched))
        if isinstance(term, Measure):
            world.terminated = world.truncated = flags
        value = _try(term, world)
        _check(term, value, len(flags))
        _refuse_edits(term, world, watched._fields)
        read |= watched.read
        if isinstance(term, Observed):
            sizes[term.name] = value.shape[1]
            observed |= watched.read
    return Inspection(sizes, "cvel" in read or bool(observed - {"qpos", "qvel"}), "sensordata" in read)


def _try(term: Term, world: World) -> Tensor:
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


class ObservationManager:
    """The actor sees its terms with noise, for each of the last `history` steps. The critic sees all, as they are."""

    def __init__(self, episodes: Episodic, terms: Sequence[Observed], sizes: Mapping[str, int], history: int) -> None:
        self._episodes, self._sizes, self._history = episodes, sizes, history
        self._actors = [term for term in terms if not term.critic_only]
        self._terms = [*self._actors, *(term for term in terms if term.critic_only)]
        self._width = sum(sizes[term.name] for term in self._actors)
        self.actor_size, self.critic_size = history * self._width, sum(sizes.values())
        self._scale = self._columns(self._terms, [term.scale for term in self._terms])
        noise = [term.scale * term.noise for term in self._actors]
        self._noise = self._columns(self._actors, noise) if any(noise) else None
        if history > 1:
            episodes.state["history"] = episodes.zeros(self.actor_size)

    def observe(self, world: World, starting: Tensor | None = None) -> Observation:
        """Observes after a step or, where `starting` is given, at the start of those environments' episodes."""
        clean = torch.cat([term.function(world, **term.parameters) for term in self._terms], dim=1) * self._scale
        seen = clean[:, : self._width]
        if self._noise is not None:
            seen = torch.addcmul(seen, self._noise, self._episodes.uniform(self._width))
        if self._history > 1:
            kept = self._episodes.state["history"]
            if starting is None:
                seen = torch.cat((seen, kept[:, : -self._width]), dim=1)
            else:
                seen = torch.where(starting[:, None], seen.repeat(1, self._history), kept)
            kept.copy_(seen)
        return Observation(seen, clean)

    def describe(self) -> dict[str, object]:
        layout = [{"name": term.name, "size": self._sizes[term.name], "scale": term.scale} for term in self._actors]
        return {"observation": layout, "history": self._history}

    def place_of(self, function: Callable[..., Tensor]) -> tuple[int, float] | None:
        """Returns the first column and the scale of the actor's newest term of this function, if it has one."""
        column = 0
        for term in self._actors:
            if term.function is function:
                return column, term.scale
            column += self._sizes[term.name]
        return None

    def symmetry(self, robot_model: RobotModel, clock: Mirror | None) -> Symmetry | None:
        kinds = [term.mirror for term in self._terms]
        if robot_model.joint_mirror is None or not all(kinds) or ("clock" in kinds and clock is None):
            return None
        mirrors = [self._mirror(term, robot_model, clock) for term in self._terms]
        actors = mirrors[: len(self._actors)] * self._history
        return Symmetry(obs=Mirror.join(actors), action=robot_model.joint_mirror, critic_obs=Mirror.join(mirrors))

    def _mirror(self, term: Observed, robot_model: RobotModel, clock: Mirror | None) -> Mirror:
        size = self._sizes[term.name]
        named = {
            "vector": _VECTOR,
            "rotation": _ROTATION,
            "joints": robot_model.joint_mirror,
            "feet": robot_model.foot_mirror,
            "clock": clock,
            "same": Mirror(range(size), [1] * size),
        }
        mirror = named.get(term.mirror) if isinstance(term.mirror, str) else term.mirror
        if mirror is None or len(mirror.sign) != size:
            raise refusal(
                f"the term {term.name} has {size} numbers, which its mirror {term.mirror!r:.80} does not fit. "
                f"Give a Mirror of that size, or one of {', '.join(named)}."
            )
        return mirror

    def _columns(self, terms: Sequence[Observed], values: Sequence[float]) -> Tensor:
        repeated = [value for term, value in zip(terms, values, strict=True) for _ in range(self._sizes[term.name])]
        return torch.tensor(repeated, dtype=torch.float32, device=self._episodes.device)


class RewardManager:
    def __init__(
        self, episodes: Episodic, terms: Sequence[Reward], penalty_scale: tuple[float, float], episode_steps: int
    ) -> None:
        self._episodes, self._terms = episodes, terms
        self._penalty_scale, self._episode_steps = penalty_scale, episode_steps
        device = episodes.device
        self._weights = torch.tensor([[term.weight / CONTROL_HZ] for term in terms], device=device)
        eased = [[term.eased and term.weight < 0] for term in terms]
        self._eased = torch.tensor(eased, device=device) if any(term.eased for term in terms) else None
        if self._eased is not None:
            # At their full size, penalties would teach an untrained robot to fall early.
            episodes.state["penalty_scale"] = torch.tensor(float(penalty_scale[0]), device=device)
            episodes.state["mean_length"] = torch.tensor(0.0, device=device)

    def compute(self, world: World, ended: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the step's reward, and each term's part in it as metrics."""
        state, weights = self._episodes.state, self._weights
        if self._eased is not None:
            weights = torch.where(self._eased, weights * state["penalty_scale"], weights)
        parts = torch.stack([term.function(world, **term.parameters) for term in self._terms]) * weights
        metrics = {f"reward/{term.name}": part for term, part in zip(self._terms, parts, strict=True)}
        if self._eased is not None:
            self._advance_curriculum(ended)
            metrics["curriculum/penalty_scale"] = state["penalty_scale"]
        return parts.sum(dim=0), metrics

    def _advance_curriculum(self, ended: Tensor) -> None:
        state, steps = self._episodes.state, self._episode_steps
        # This is a running mean over about as many episodes as there are worlds.
        length = state["mean_length"] + ((state["age"] - state["mean_length"]) * ended).mean()
        direction = (length > _LONG_EPISODE * steps).float() - (length < _SHORT_EPISODE * steps).float()
        scale = (state["penalty_scale"] * (1 + _GROWTH * direction)).clamp(*self._penalty_scale)
        self._episodes.set_state(mean_length=length, penalty_scale=scale)
