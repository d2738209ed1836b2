"""Builds the parts of a run's algorithm, which the registry names."""

from typing import Any

import torch

from mpstrain.algorithms.agent import Agent, Policy
from mpstrain.algorithms.exploration import Noise
from mpstrain.contract.config.registry import find_algorithm, find_simulator, find_task
from mpstrain.contract.config.settings import TrainConfig
from mpstrain.contract.config.task_recipes import GENERAL
from mpstrain.env import EnvSpec
from mpstrain.host.seeds import derive


def recipe(task: str, algorithm: str, simulator: str, *, gpu: bool) -> dict[str, object]:
    """Returns the keys that a run gets where the user sets nothing. `gpu` says whether the learner is on one."""
    entry = find_task(task)
    found = {**entry.recipe.keys, **_agent_class(algorithm).RECIPES.get(entry.recipe.name, {})}
    if gpu and find_simulator(simulator).gpu_scale and entry.recipe is not GENERAL:
        found["training.replay_pipeline"] = "gpu_resident"
    return found


def make_agent(config: TrainConfig, spec: EnvSpec, device: torch.device) -> Agent[Any]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(config.algo.seed, "networks"))
        return _agent_class(config.algorithm)(spec, config.algo, device)


def make_policy(config: TrainConfig, spec: EnvSpec) -> Policy:
    """Makes an actor that only acts, for weights to be loaded into."""
    return _agent_class(config.algorithm).make_policy(spec, config.algo.algo_params).requires_grad_(False)


def make_noise(config: TrainConfig, spec: EnvSpec, device: torch.device) -> Noise:
    repeat = _agent_class(config.algorithm).max_noise_repeat(config.algo.algo_params)
    return Noise(config.algo.num_envs, spec.action_dim, repeat).to(device)


def _agent_class(algorithm: str) -> type[Agent[Any]]:
    found: type[Agent[Any]] = find_algorithm(algorithm).agent_class()
    return found
