"""Turns a task's terms into its observations and its reward."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mpstrain.env import Mirror, Observation, Symmetry
from mpstrain.episodic import Episodic
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import CONTROL_HZ, refusal
from mpstrain.robots.terms import Observed, Reward
from mpstrain.robots.world import World

_VECTOR, _ROTATION = Mirror([0, 1, 2], [1, -1, 1]), Mirror([0, 1, 2], [-1, 1, -1])

# Penalties grow while episodes last over the larger share of their time limit, and shrink under the smaller.
_SHORT_EPISODE, _LONG_EPISODE, _GROWTH = 0.15, 0.75, 0.001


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
        # Such a term may have the name of one of ours, which is then not what a robot's controller gives.
        own = [term.name for term in self._actors if not str(term.function.__module__).startswith("mpstrain.")]
        return {"observation": layout, "history": self._history} | ({"own_terms": own} if own else {})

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

    def compute(self, world: World) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the step's reward, and each term's part in it as metrics."""
        state, weights = self._episodes.state, self._weights
        if self._eased is not None:
            weights = torch.where(self._eased, weights * state["penalty_scale"], weights)
        parts = torch.stack([term.function(world, **term.parameters) for term in self._terms]) * weights
        metrics = {f"reward/{term.name}": part for term, part in zip(self._terms, parts, strict=True)}
        if self._eased is not None:
            self._advance_curriculum(world.terminated | world.truncated)
            metrics["curriculum/penalty_scale"] = state["penalty_scale"]
        return parts.sum(dim=0), metrics

    def end_curriculum(self) -> None:
        """From now on the penalties count in full, as they do once training has settled."""
        most = self._penalty_scale[1]
        self._penalty_scale = most, most
        if self._eased is not None:
            self._episodes.state["penalty_scale"].fill_(most)

    def _advance_curriculum(self, ended: Tensor) -> None:
        state, steps = self._episodes.state, self._episode_steps
        # This is a running mean over about as many episodes as there are worlds.
        length = state["mean_length"] + ((state["age"] - state["mean_length"]) * ended).mean()
        direction = (length > _LONG_EPISODE * steps).float() - (length < _SHORT_EPISODE * steps).float()
        scale = (state["penalty_scale"] * (1 + _GROWTH * direction)).clamp(*self._penalty_scale)
        self._episodes.set_state(mean_length=length, penalty_scale=scale)
