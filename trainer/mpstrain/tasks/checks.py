"""Checks what a task gives. A wrong shape would otherwise broadcast in silence, or fail far from its cause."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_json
from torch import Tensor

from mpstrain.api.errors import InputError, Reason
from mpstrain.config import keys
from mpstrain.env import Environment, EnvSpec, Observation, Step
from mpstrain.episodic import Episodic
from mpstrain.tasks.inputs import WAY_ON

# Libraries write "no limit" as a number from this size on, as MuJoCo does, or as the largest float.
_UNBOUNDED = 1e10
_ROBOT_FACTS = ("joint_names", "standing_pose", "kp", "kv", "torque_limit")
_METRIC_TYPES = (Tensor, int, float, np.ndarray, np.generic, list, tuple)


def check_spec(task: str, spec: EnvSpec) -> None:
    try:
        # Each checkpoint stores the spec in this way.
        TypeAdapter(EnvSpec).validate_json(
            to_json({field.name: getattr(spec, field.name) for field in fields(EnvSpec)})
        )
    except PydanticSerializationError as error:
        raise refusal(task, f"has a spec that cannot be stored: {error}. Use numbers, text, lists and dicts.") from None
    except ValidationError as error:
        raise refusal(task, f"has a bad spec: {keys.describe(error, 'spec.')[0]}") from None
    low, high = spec.action_low, spec.action_high
    if not 0 < len(low) == len(high):
        raise refusal(task, f"has {len(low)} values in action_low and {len(high)} in action_high. Give one an action.")
    for index, (least, most) in enumerate(zip(low, high, strict=True)):
        if not -_UNBOUNDED < least <= most < _UNBOUNDED:
            found = "is unbounded" if least <= most else "has no range"
            raise refusal(task, f"has an action that {found}: number {index} is [{least:g}, {most:g}]. Give it limits.")
    if spec.obs_dim < 1 or (spec.critic_obs_dim is not None and spec.critic_obs_dim < 1):
        raise refusal(task, "has an empty observation. Set obs_dim, and critic_obs_dim or None.")
    if spec.symmetry:
        for name, size in (("obs", spec.obs_dim), ("action", len(low)), ("critic_obs", spec.critic_obs_dim)):
            mirror = getattr(spec.symmetry, name)
            if size and not (mirror and sorted(mirror.index) == [*range(size)] and len(mirror.sign) == size):
                raise refusal(task, f"has a bad symmetry.{name}. It must name each of {size} entries once.")


def check_same_robot(trained: EnvSpec, environment: Environment) -> None:
    """Catches an edit that no file shows, such as a gain that comes from a variable of the environment."""
    for fact in _ROBOT_FACTS if isinstance(environment, Episodic) else ():
        then, now = (to_json(spec.deployment.get(fact)) for spec in (trained, environment.spec))
        if fact in trained.deployment and then != now:
            change = f"the robot's {fact} was {then.decode():.200} and is now {now.decode():.200}."
            raise InputError(Reason.CONFIG_MISMATCH, f"{change} {WAY_ON}")


class ResultChecks:
    """Checks the shapes and types of a task's results. It never reads a tensor, so it can run at every step."""

    def __init__(self, task: str, spec: EnvSpec, num_envs: int) -> None:
        self._task, self._spec, self._num_envs = task, spec, num_envs

    def observation(self, found: Any) -> Observation:
        if not isinstance(found, Observation):
            raise refusal(self._task, f"gave {found!r:.80} as an observation. It must be an Observation.")
        self._tensor("actor", found.actor, (self._num_envs, self._spec.obs_dim))
        if self._spec.critic_obs_dim:
            self._tensor("critic", found.critic, (self._num_envs, self._spec.critic_obs_dim))
        return found

    def step(self, found: Any) -> Step:
        if not isinstance(found, Step):
            raise refusal(self._task, f"gave {found!r:.80} from `step`. It must return a Step.")
        self.observation(found.observation)
        self._tensor("reward", found.reward, (self._num_envs,))
        self._tensor("terminated", found.terminated, (self._num_envs,), is_flag=True)
        self._tensor("truncated", found.truncated, (self._num_envs,), is_flag=True)
        for name, value in found.metrics.items():
            if not isinstance(name, str) or not isinstance(value, _METRIC_TYPES):
                raise refusal(self._task, f"gave the metric {name!r} as {value!r:.80}. A metric is a named tensor.")
        return found

    def _tensor(self, name: str, value: object, shape: tuple[int, ...], *, is_flag: bool = False) -> None:
        if not isinstance(value, Tensor) or value.shape != shape or (value.dtype == torch.bool) != is_flag:
            what = f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else type(value)
            kind = "bool" if is_flag else "float"
            raise refusal(self._task, f"gave {name} as {what}. It must be a {kind} tensor, {shape}.")


def check_first_observations(task: str, rows: Tensor) -> None:
    """One environment that starts from NaN is the NaN guard's business. If all do, the task cannot be trained."""
    broken = ~rows.cpu().isfinite()
    if broken.any(dim=1).all():
        entries = broken.any(dim=0).nonzero().flatten().tolist()
        raise refusal(
            task, f"starts every environment with NaN or infinity, at the entries {entries[:8]}. Mend `reset`."
        )


def check_state(task: str, state: object) -> None:
    if not isinstance(state, Mapping):
        raise refusal(task, f"gave {state!r:.80} from `state_dict`. It must return a dict of tensors, or None.")
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise refusal(
                task,
                f"gave {name!r} as {type(value).__name__} from `state_dict`, which must map names to tensors. "
                "Wrap a number or an array with torch.as_tensor.",
            )


def refusal(task: str, complaint: str) -> InputError:
    return InputError(Reason.INVALID_TASK, f"task {task} {complaint}")
