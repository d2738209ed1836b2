"""This is the public interface for a task, which is a batch of environments that steps on torch tensors.

`--task module:factory` calls `factory(context, **options)`, where `options` are the run's `env.*` keys, and expects an
`Environment`. Tensors are float32 (flags are bool) with the environments along the first axis.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

__all__ = ["Context", "EnvSpec", "Environment", "Mirror", "Observation", "Step", "Symmetry"]

# It is given the name of a copy, the original files or keys, and a function that makes the copy. It returns the copy.
Keep = Callable[[str, Sequence[object], Callable[[], bytes]], bytes]


def keep_nothing(name: str, origin: Sequence[object], read: Callable[[], bytes]) -> bytes:
    return read()


@dataclass(frozen=True, kw_only=True)
class Context:
    """The context holds what the trainer tells a task's factory."""

    num_envs: int
    seed: int
    # Actions arrive on this device. Results on another one are copied.
    device: torch.device
    simulator: str
    # The simulator may keep this many CPU threads busy.
    threads: int = 1
    # These options tell the simulator its GPU in its own terms, such as {"isaacgym_device_id": 0}.
    simulator_options: Mapping[str, object] = field(default_factory=dict)
    # A robot's task reads its files through this, so that a run keeps them.
    _keep: Keep = field(default=keep_nothing, repr=False)


@dataclass(frozen=True)
class Mirror:
    """Describes the left-right mirror of a vector: `mirrored[i] = sign[i] * vector[index[i]]`."""

    index: Sequence[int]
    sign: Sequence[float]

    def __post_init__(self) -> None:
        _make_plain(self, Mirror)

    @staticmethod
    def join(parts: Sequence["Mirror"]) -> "Mirror":
        """Returns the mirror of several vectors laid end to end."""
        index: list[int] = []
        sign: list[float] = []
        for part in parts:
            index += [len(sign) + source for source in part.index]
            sign += part.sign
        return Mirror(index, sign)


@dataclass(frozen=True, kw_only=True)
class Symmetry:
    obs: Mirror
    action: Mirror
    critic_obs: Mirror | None = None


@dataclass(frozen=True, kw_only=True)
class EnvSpec:
    """Describes the shape of a task. It holds plain values only, so an array or a tensor in it becomes a list."""

    obs_dim: int
    # An action whose two bounds are equal is not learned.
    action_low: Sequence[float]
    action_high: Sequence[float]
    # Set this when the critic has its own, privileged observation.
    critic_obs_dim: int | None = None
    # `algo.use_symmetry` needs this.
    symmetry: Symmetry | None = None
    # If the actor's observation holds the last action, this gives its first column and the factor on it.
    # `algo.algo_params.smoothness` needs this.
    last_action: tuple[int, float] | None = None
    # This JSON is exported beside the policy, to give a robot's controller the observation layout, gains and control
    # rate.
    deployment: Mapping[str, Any] = field(default_factory=dict)
    # A policy's score is the sum of these measures, each times its weight, as in {"distance": -1}. Higher is better.
    # If this is empty, the score is the return.
    score: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _make_plain(self, EnvSpec)

    @property
    def action_dim(self) -> int:
        return len(self.action_low)


@dataclass(frozen=True)
class Observation:
    actor: Tensor
    critic: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Step:
    # This is what each environment looks like after the action, even where its episode ended.
    observation: Observation
    reward: Tensor
    # The episode ended by the task's own rule, such as a fall: nothing follows it.
    terminated: Tensor
    # The episode was cut off, as by a time limit: its value goes on.
    truncated: Tensor
    # A metric has any number of values, whose mean is logged under its name. NaN stands for no value. A capturable
    # task must give the same metrics at every step, and only those of the steps that are logged are read.
    # A name that starts with `task/` is a measure of how well the task is done, with a value for each environment. It
    # is read at every step, and `play`, the summary and the report give it too.
    metrics: Mapping[str, Tensor] = field(default_factory=dict)


class Environment(ABC):
    """Steps a batch of environments. It never resets itself: the trainer calls `reset` for those that ended.

    The trainer is done with a result before its next call, so an environment may reuse its buffers.
    """

    spec: EnvSpec
    # True lets the trainer compile `step` and `reset` and replay them as a CUDA graph, which runs none of their Python.
    # They must then use only torch operations on `context.device`, change their state in place (`copy_`, `add_`),
    # never read a tensor's value on the host, and draw from torch's default generator, which the trainer seeds.
    capturable: bool = False

    @abstractmethod
    def reset(self, mask: Tensor) -> Observation:
        """Starts an episode in the environments where `mask` is true, whatever their state, even NaN.

        Returns a row for every environment; only the masked rows are read. On a GPU this is called after each step,
        because asking whether any episode ended would wait for the device.
        """

    @abstractmethod
    def step(self, action: Tensor) -> Step:
        """Advances every environment. `action` lies between the spec's `action_low` and `action_high`."""

    def state_dict(self) -> dict[str, Tensor] | None:
        """Returns all that decides what happens next, including random state.

        If it returns None, a resumed run restarts the episodes.
        """
        return None

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restores what `state_dict` gave, from CPU tensors, into an environment that was just reset."""
        raise NotImplementedError(f"{type(self).__name__} has state_dict but no load_state_dict")

    def begin_evaluation(self) -> int | None:
        """Tells the task that the episodes from its next reset on are to judge a policy. No training follows.

        It may return the number of steps in the longest of them, so that the evaluation cuts none off.
        """
        return None

    def render(self) -> Tensor | None:
        """Draws the first environment as a uint8 picture of shape (height, width, 3), if the task can draw."""
        return None

    def close(self) -> None:  # noqa: B027
        """Frees the simulator."""


def _make_plain(record: object, declared_by: type[Mirror | EnvSpec]) -> None:
    for declared in fields(declared_by):
        object.__setattr__(record, declared.name, _plain(getattr(record, declared.name)))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return list(map(_plain, value)) if isinstance(value, list | range) else value
