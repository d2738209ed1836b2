"""Runs any Gymnasium environment with continuous actions as a batch.

Gymnasium's own vector environments reset by themselves, a step late; here the trainer asks for each reset.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.wrappers import OrderEnforcing, TimeLimit
from torch import Tensor

from mpstrain.api.errors import InputError
from mpstrain.config.config import derive_seed
from mpstrain.config.keys import keyword_arguments
from mpstrain.env import Context, Environment, EnvSpec, Observation, Step
from mpstrain.tasks.checks import check_spec, refusal

# Many environments hand their seed to NumPy's legacy generator, or to a C int.
_SEEDS = 2**31
# Floats count as an image from this height and width on. A stack of a few small observations does not.
_LEAST_IMAGE_SIDE = 28


def build(context: Context, task: str, given: Mapping[str, object]) -> Environment:
    return Gym(context, task.removeprefix("gym:").strip(), keyword_arguments(given))


class Gym(Environment):
    def __init__(self, context: Context, name: str, options: dict[str, Any]) -> None:
        self._name, first = name, _make(name, options)
        self._actions, self._space = _action_box(name, first.action_space), first.observation_space
        layout = [_describe(name, label, part) for label, part in _parts(self._space)]
        self._obs = np.zeros((context.num_envs, spaces.flatdim(self._space)), np.float32)
        self.spec = EnvSpec(
            obs_dim=self._obs.shape[1],
            action_low=self._actions.low.ravel().tolist(),
            action_high=self._actions.high.ravel().tolist(),
            deployment={"gymnasium_id": name, "observation": layout},
        )
        check_spec(f"gym:{name}", self.spec)
        self._refuse_the_old_interface(first)
        self._environments = [first, *(_make(name, options) for _ in range(context.num_envs - 1))]
        self._seeds: list[int | None] = [
            derive_seed(context.seed, "world", i) % _SEEDS for i in range(context.num_envs)
        ]

    def reset(self, mask: Tensor) -> Observation:
        for i in np.flatnonzero(mask.numpy(force=True)):
            self._obs[i] = self._flatten(self._environments[i].reset(seed=self._seeds[i])[0])
            self._seeds[i] = None
        return Observation(torch.from_numpy(self._obs))

    def step(self, action: Tensor) -> Step:
        actions = action.numpy(force=True).astype(self._actions.dtype).reshape(-1, *self._actions.shape)
        # Rounding to float32 can carry a bound of float64 just outside the space, where a strict environment raises.
        actions = actions.clip(self._actions.low, self._actions.high)
        results = np.empty((3, len(self._environments)), np.float32)
        for i, environment in enumerate(self._environments):
            obs, reward, terminated, truncated, _ = environment.step(actions[i])
            self._obs[i] = self._flatten(obs)
            results[:, i] = self._number(reward), self._number(terminated), self._number(truncated)
        rewards, ended, timed_out = torch.from_numpy(results)
        observation = Observation(torch.from_numpy(self._obs))
        return Step(observation=observation, reward=rewards, terminated=ended > 0, truncated=timed_out > 0)

    def render(self) -> Tensor | None:
        frame: Any = self._environments[0].render()
        return None if frame is None else torch.from_numpy(np.array(frame))

    def close(self) -> None:
        for environment in self._environments:
            environment.close()

    def _flatten(self, obs: object) -> np.ndarray:
        try:
            flat = np.asarray(spaces.flatten(self._space, obs))
            if flat.shape == self._obs.shape[1:]:
                return flat
        except (LookupError, TypeError, ValueError):
            pass
        raise _refusal(self._name, f"gave the observation {obs!r:.120}, which does not fit its space {self._space}.")

    def _number(self, value: object) -> float:
        try:
            return float(np.asarray(value).item())
        except (TypeError, ValueError):
            complaint = f"gave {value!r:.80} as its reward or as an episode's end. Each must be a single value."
            raise _refusal(self._name, complaint) from None

    def _refuse_the_old_interface(self, environment: gymnasium.Env[Any, Any]) -> None:
        """Tries one reset and one step, beneath the wrappers of `make`, which would trip over the old results."""
        while isinstance(environment, TimeLimit | OrderEnforcing):
            environment = environment.env
        advice = "Update it to Gymnasium's interface, or wrap it with shimmy's GymV21CompatibilityV0."
        try:
            inspect.signature(environment.reset).bind(seed=0)
        except TypeError:
            raise _refusal(self._name, f"has a `reset` that takes no seed. {advice}") from None
        first: object = environment.reset(seed=0)
        if not (isinstance(first, tuple | list) and len(first) == 2 and isinstance(first[1], Mapping | None)):
            raise _refusal(self._name, f"gave {first!r:.80} from `reset`, and not (observation, info). {advice}")
        if (count := len(environment.step(self._actions.low / 2 + self._actions.high / 2))) != 5:
            needed = "(observation, reward, terminated, truncated, info)"
            raise _refusal(self._name, f"gave {count} values from `step`, and not {needed}. {advice}")


def _make(name: str, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    try:
        return gymnasium.make(name, disable_env_checker=True, **options)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise _refusal(name, f"cannot be made: {error}") from None
    except TypeError as error:
        if "unexpected keyword" not in str(error):
            raise
        raise _refusal(name, f"does not take these env.* keys: {error}") from None


def _action_box(name: str, space: gymnasium.Space[Any]) -> spaces.Box:
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.dtype, np.floating):
        raise _refusal(name, f"has the action space {space}, and SAC needs continuous actions: a Box of floats.")
    return space


def _parts(space: gymnasium.Space[Any], path: tuple[object, ...] = ()) -> Iterator[tuple[str, gymnasium.Space[Any]]]:
    """Yields each plain part of an observation with its dotted name, in the order in which they are flattened."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _parts(part, (*path, key))
    else:
        yield ".".join(map(str, path)) or "observation", space


def _describe(name: str, label: str, part: gymnasium.Space[Any]) -> dict[str, object]:
    """Returns a part's entry in `policy.json`. Raises InputError for one that is no state observation."""
    if isinstance(part, spaces.Box) and _is_image(part):
        raise _refusal(name, f"has an image observation of shape {part.shape}. Use state observations.")
    if not part.is_np_flattenable:
        raise _refusal(name, f"has the observation {part}, which is no vector. Use state observations.")
    one_hot = {"encoding": "one-hot"} if isinstance(part, spaces.Discrete | spaces.MultiDiscrete) else {}
    return {"name": label, "size": spaces.flatdim(part), "shape": part.shape} | one_hot


def _is_image(box: spaces.Box) -> bool:
    if box.dtype == np.uint8:
        return len(box.shape) >= 2
    return len(box.shape) >= 3 and sorted(box.shape)[-2] >= _LEAST_IMAGE_SIDE


def _refusal(name: str, complaint: str) -> InputError:
    return refusal(f"gym:{name}", complaint)
