"""Small agents and batches."""

import torch

from mpstrain.algorithms.agent import make_agent
from mpstrain.algorithms.updater import Updater
from mpstrain.config.registry import ALGORITHMS
from mpstrain.env import EnvSpec, Mirror, Symmetry
from mpstrain.replay.layout import RowLayout
from tests.configs import plain

SYMMETRY = Symmetry(
    obs=Mirror([1, 0, 2], [1, 1, -1]), action=Mirror([1, 0], [-1, -1]), critic_obs=Mirror([0, 1, 3, 2], [1, -1, 1, 1])
)
SPEC = EnvSpec(
    obs_dim=3, critic_obs_dim=4, action_low=[-1, -1], action_high=[1, 1], symmetry=SYMMETRY, last_action=(1, 2)
)
LAYOUT, ROWS = RowLayout(SPEC), 8


def updater(algorithm, device="cpu", algo=None, **params):
    small = {"actor_layers": [8], "critic_layers": [8, 8], "actor_width": 4, "critic_width": 4, "blocks": 1}
    usual = small | {"precision": "float32", "actor_every": 2, "initial_alpha": 0.3}
    known = ALGORITHMS[algorithm].agent_class().PARAMS.model_fields
    params = {name: value for name, value in usual.items() if name in known} | params
    keys = {f"algo.algo_params.{name}": value for name, value in params.items()}
    keys |= {
        f"algo.{name}": value for name, value in ({"batch_size": ROWS, "updates_per_step": 2} | (algo or {})).items()
    }
    config = plain("pendulum", algorithm, None, keys)
    return Updater(make_agent(config, SPEC, torch.device(device)), SPEC, torch.device(device))


def rows(count=2 * ROWS, seed=0):
    made = torch.randn(count, LAYOUT.width, generator=torch.Generator().manual_seed(seed))
    made[:, LAYOUT.alive] = made[:, LAYOUT.alive] > -0.5
    return made
