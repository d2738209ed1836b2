"""Checks what a task gives. A wrong shape would otherwise broadcast in silence, or fail far from its cause."""

import math

import torch

from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.env import EnvSpec, Observation, Step


def check_spec(task: str, spec: EnvSpec) -> None:
    low, high = spec.action_low, spec.action_high
    if not 0 < len(low) == len(high) or not all(-math.inf < a < b < math.inf for a, b in zip(low, high, strict=True)):
        raise refusal(task, "has bad action bounds. Give each action a finite action_low below action_high.")
    if spec.obs_dim < 1 or spec.critic_obs_dim == 0:
        raise refusal(task, "has an empty observation. Set obs_dim, and critic_obs_dim or None.")
    if spec.symmetry:
        for name, size in (("obs", spec.obs_dim), ("action", len(low)), ("critic_obs", spec.critic_obs_dim)):
            mirror = getattr(spec.symmetry, name)
            if size and not (mirror and sorted(mirror.index) == [*range(size)] and len(mirror.sign) == size):
                raise refusal(task, f"has a bad symmetry.{name}. It must name each of {size} entries once.")


def check_result(task: str, spec: EnvSpec, num_envs: int, result: Observation | Step) -> None:
    observation = result.observation if isinstance(result, Step) else result
    if not isinstance(observation, Observation):
        raise refusal(task, f"gave {observation!r:.80}. reset must return an Observation, and step a Step.")
    expected: dict[str, tuple[object, tuple[int, ...]]] = {"actor": (observation.actor, (spec.obs_dim,))}
    if spec.critic_obs_dim:
        expected["critic"] = observation.critic, (spec.critic_obs_dim,)
    if isinstance(result, Step):
        expected |= {name: (getattr(result, name), ()) for name in ("reward", "terminated", "truncated")}
    for name, (value, shape) in expected.items():
        flag = name in ("terminated", "truncated")
        found = (tuple(value.shape), value.dtype == torch.bool) if isinstance(value, torch.Tensor) else None
        if found != ((num_envs, *shape), flag):
            what = f"{value.dtype} {tuple(value.shape)}" if isinstance(value, torch.Tensor) else type(value)
            kind = "bool" if flag else "float"
            raise refusal(task, f"gave {name} as {what}. It must be a {kind} tensor, {(num_envs, *shape)}.")


def refusal(task: str, complaint: str) -> InputError:
    return InputError(Reason.INVALID_TASK, f"task {task} {complaint}")
