"""A collector's step on the GPU, by itself."""

import torch

from mpstrain.env import Context
from mpstrain.tasks.loader import build_environment
from mpstrain.training.stepper import Stepper
from tests.configs import plain

GPU, WORLDS = torch.device("cuda", 0), 3


def stepper(task, *, fast, simulator="torch", keys=None):
    """FlashSAC's actor holds its noise, so that has state too."""
    own = {"algo.num_envs": WORLDS, "algo.algo_params.actor_width": 4, "algo.algo_params.use_compile": fast}
    config = plain(task, "flashsac", simulator, own | (keys or {}))
    torch.manual_seed(0)
    context = Context(num_envs=WORLDS, seed=0, device=GPU, simulator=simulator)
    return Stepper(config, build_environment(task, config.env, context), GPU)


@torch.no_grad()
def rows_of(made, chunks):
    """Two steps for each of these chunk numbers. The first chunk acts at random."""
    found = []
    for chunk in chunks:
        made.seed(chunk)
        made.act_at_random(chunk == 1)
        for _ in range(2):
            made.step()
            found.append(made.rows.cpu())
    return torch.stack(found)
