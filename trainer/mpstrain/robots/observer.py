"""Joins a task's observed terms into the actor's and the critic's observations, and works out their mirrors."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from mpstrain.env import Mirror, Observation, Symmetry
from mpstrain.execution.episodes import Episodic
from mpstrain.robots.rig import Rig
from mpstrain.robots.robot import refusal
from mpstrain.robots.terms import Observed
from mpstrain.robots.world import World

_VECTOR, _ROTATION = Mirror([0, 1, 2], [1, -1, 1]), Mirror([0, 1, 2], [-1, 1, -1])


class Observer:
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

    def symmetry(self, rig: Rig, clock: Mirror | None) -> Symmetry | None:
        kinds = [term.mirror for term in self._terms]
        if rig.joint_mirror is None or not all(kinds) or ("clock" in kinds and clock is None):
            return None
        mirrors = [self._mirror(term, rig, clock) for term in self._terms]
        actors = mirrors[: len(self._actors)] * self._history
        return Symmetry(obs=Mirror.join(actors), action=rig.joint_mirror, critic_obs=Mirror.join(mirrors))

    def _mirror(self, term: Observed, rig: Rig, clock: Mirror | None) -> Mirror:
        size = self._sizes[term.name]
        named = {
            "vector": _VECTOR,
            "rotation": _ROTATION,
            "joints": rig.joint_mirror,
            "feet": rig.foot_mirror,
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
