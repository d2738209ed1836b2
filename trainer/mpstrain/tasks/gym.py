"""Runs any Gymnasium environment with continuous actions as a batch.

Gymnasium's own vector environments reset by themselves, a step late; here the trainer asks for each reset.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from mpstrain.contract.config.keys import keyword_arguments
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.env import Context, Environment, EnvSpec, Observation, Step
from mpstrain.host.seeds import derive


def build(context: Context, task: str, given: Mapping[str, object]) -> Environment:
    return Gym(context, task.removeprefix("gym:").strip(), keyword_arguments(given))


class Gym(Environment):
    def __init__(self, context: Context, name: str, options: dict[str, Any]) -> None:
        self._environments = [_make(name, options) for _ in range(context.num_envs)]
        self._actions = _action_box(name, self._environments[0].action_space)
        self._space = self._environments[0].observation_space
        _refuse_images(name, self._space)
        self._seeds: list[int | None] = [derive(context.seed, "world", i) for i in range(context.num_envs)]
        self._obs = np.zeros((context.num_envs, spaces.flatdim(self._space)), np.float32)
        self.spec = EnvSpec(
            obs_dim=self._obs.shape[1],
            action_low=self._actions.low.ravel().tolist(),
            action_high=self._actions.high.ravel().tolist(),
            deployment={"gymnasium_id": name},
        )

    def reset(self, mask: Tensor) -> Observation:
        for i in np.flatnonzero(mask.numpy(force=True)):
            self._obs[i] = np.asarray(spaces.flatten(self._space, self._environments[i].reset(seed=self._seeds[i])[0]))
            self._seeds[i] = None
        return Observation(torch.from_numpy(self._obs))

    def step(self, action: Tensor) -> Step:
        actions = action.numpy(force=True).astype(self._actions.dtype).reshape(-1, *self._actions.shape)
        results = np.empty((3, len(self._environments)), np.float32)
        for i, environment in enumerate(self._environments):
            obs, reward, terminated, truncated, _ = environment.step(actions[i])
            self._obs[i] = np.asarray(spaces.flatten(self._space, obs))
            results[:, i] = float(reward), terminated, truncated
        rewards, ended, timed_out = torch.from_numpy(results)
        observation = Observation(torch.from_numpy(self._obs))
        return Step(observation=observation, reward=rewards, terminated=ended > 0, truncated=timed_out > 0)

    def render(self) -> Tensor | None:
        frame: Any = self._environments[0].render()
        return None if frame is None else torch.from_numpy(np.array(frame))

    def close(self) -> None:
        for environment in self._environments:
            environment.close()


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
    if not space.is_bounded():
        raise _refusal(name, f"has unbounded actions, {space}. Give them finite bounds.")
    return space


def _refuse_images(name: str, space: gymnasium.Space[Any]) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            _refuse_images(name, part)
    elif isinstance(space, spaces.Box) and len(space.shape) >= (2 if space.dtype == np.uint8 else 3):
        raise _refusal(name, f"has an image observation of shape {space.shape}. Use state observations.")
    elif not space.is_np_flattenable:
        raise _refusal(name, f"has the observation {space}, which is no vector. Use state observations.")


def _refusal(name: str, complaint: str) -> InputError:
    return InputError(Reason.INVALID_TASK, f"gym:{name} {complaint}")
