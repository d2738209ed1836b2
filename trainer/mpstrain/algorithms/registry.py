"""From an algorithm's name to its parts."""

from typing import Any

import torch

from mpstrain.algorithms.base import Agent
from mpstrain.algorithms.exploration import Noise
from mpstrain.algorithms.fastsac import FastSac
from mpstrain.algorithms.flashsac import FlashSac
from mpstrain.algorithms.networks import Policy
from mpstrain.algorithms.sac import Sac
from mpstrain.algorithms.warpsac import WarpSac
from mpstrain.contract.config.settings import TrainConfig
from mpstrain.env import EnvSpec
from mpstrain.host.seeds import derive

_AGENTS: dict[str, type[Agent[Any]]] = {
    "sac": Sac,
    "fastsac": FastSac,
    "flashsac": FlashSac,
    "warpsac": WarpSac,
}


def make_agent(config: TrainConfig, spec: EnvSpec, device: torch.device) -> Agent[Any]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(config.algo.seed, "networks"))
        return _AGENTS[config.algorithm](spec, config.algo, device)


def make_policy(config: TrainConfig, spec: EnvSpec) -> Policy:
    """An actor that only acts, for weights to be loaded into."""
    return _AGENTS[config.algorithm].make_policy(spec, config.algo.algo_params).requires_grad_(False)


def make_noise(config: TrainConfig, spec: EnvSpec, device: torch.device) -> Noise:
    repeat = _AGENTS[config.algorithm].max_noise_repeat(config.algo.algo_params)
    return Noise(config.algo.num_envs, spec.action_dim, repeat).to(device)
