"""From `--task` to an environment, with a check of what a user's own factory gives."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch

from mpstrain.contract.config import keys
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.env import Context, Environment, EnvSpec, Observation, Step
from mpstrain.tasks.options import built_in_options, keyword_arguments


def build_environment(task: str, given: Mapping[str, object], context: Context) -> Environment:
    """`given` are the `env.*` keys. Each task is imported only when it is asked for."""
    options = built_in_options(task, given)
    if task == "pendulum":
        from mpstrain.tasks.pendulum import Pendulum

        return Pendulum(context)
    if task == "g1_walk_flat":
        from mpstrain.tasks.g1.walk import Walk

        return Walk(context, options)
    if task == "g1_motion_tracking":
        from mpstrain.tasks.g1.tracking import Tracking

        return Tracking(context, options)
    if task.startswith("gym:"):
        from mpstrain.tasks.gym import Gym

        return Gym(context, task.removeprefix("gym:").strip(), keyword_arguments(given))
    # As `python -m` would, but last, so that a stray file cannot hide a library.
    sys.path.append(str(Path.cwd()))
    try:
        factory = check_factory(task, given)
    except ModuleNotFoundError as error:
        raise _refusal(task, f"needs the module {error.name}. Install it, or put its folder on PYTHONPATH.") from None
    environment = factory(context)
    if not isinstance(environment, Environment) or not isinstance(getattr(environment, "spec", None), EnvSpec):
        raise _refusal(task, f"returned {environment!r:.80}. It must return an Environment that has a spec.")
    _check_spec(task, environment.spec)
    return environment


def check_result(task: str, spec: EnvSpec, num_envs: int, result: Observation | Step) -> None:
    """A wrong shape would otherwise broadcast in silence, or fail far from its cause."""
    observation = result.observation if isinstance(result, Step) else result
    if not isinstance(observation, Observation):
        raise _refusal(task, f"gave {observation!r:.80}. reset must return an Observation, and step a Step.")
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
            raise _refusal(task, f"gave {name} as {what}. It must be a {kind} tensor, {(num_envs, *shape)}.")


def check_factory(task: str, given: Mapping[str, object]) -> Callable[[Context], object]:
    """Imports `module:factory`, and binds these keys to it. A failed import is left to the caller."""
    module_name, _, name = task.partition(":")
    factory: Callable[..., object] | None = getattr(importlib.import_module(module_name), name, None)
    if not callable(factory):
        raise _refusal(task, f"names no function or class: {module_name} has no callable {name}.")
    # A mesh called 007 is a name, where the factory says that it takes text.
    parameters = inspect.signature(factory).parameters.values()
    texts = [f"env.{p.name}" for p in parameters if p.annotation in (str, "str") or isinstance(p.default, str)]
    arguments = keyword_arguments(given, texts)
    _check_keys(task, factory, arguments)
    return partial(factory, **arguments)


def _check_keys(task: str, factory: Callable[..., object], arguments: Mapping[str, object]) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(None, **arguments)
    except TypeError as error:
        known = list(signature.parameters)[1:]
        if unknown := [name for name in arguments if name not in known]:
            raise keys.invalid(keys.unknown_key(f"env.{unknown[0]}", [f"env.{n}" for n in known])) from None
        raise _refusal(task, f"is called as factory(context, **the env.* keys), which fails: {error}.") from None


def _check_spec(task: str, spec: EnvSpec) -> None:
    low, high = spec.action_low, spec.action_high
    if not 0 < len(low) == len(high) or not all(-math.inf < a < b < math.inf for a, b in zip(low, high, strict=True)):
        raise _refusal(task, "has bad action bounds. Give each action a finite action_low below action_high.")
    if spec.obs_dim < 1 or spec.critic_obs_dim == 0:
        raise _refusal(task, "has an empty observation. Set obs_dim, and critic_obs_dim or None.")
    if spec.symmetry:
        for name, size in (("obs", spec.obs_dim), ("action", len(low)), ("critic_obs", spec.critic_obs_dim)):
            mirror = getattr(spec.symmetry, name)
            if size and not (mirror and sorted(mirror.index) == [*range(size)] and len(mirror.sign) == size):
                raise _refusal(task, f"has a bad symmetry.{name}. It must name each of {size} entries once.")


def _refusal(task: str, complaint: str) -> InputError:
    return InputError(Reason.INVALID_TASK, f"task {task} {complaint}")
