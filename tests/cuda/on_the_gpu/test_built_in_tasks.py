"""The robots' physics is MuJoCo Warp's, on the CPU. Dynamo and AOTAutograd really trace the step."""

import pytest
import torch
import warp

from mpstrain.replay.layout import ENDED
from tests.cuda.steppers import rows_of, stepper
from tests.robots.test_built_in import VARIED
from tests.testbed.cache import REPOSITORY
from tests.testbed.drivers import counts

# The simulator, the episode's length, and how many graphs of torch's the physics cuts the step into.
TASKS = {
    "pendulum": ("torch", 200, 1),
    "g1_walk_flat": ("mjwarp", 1000, 2),
    "go1_walk_flat": ("mjwarp", 1000, 2),
    "g1_motion_tracking": ("mjwarp", 500, 3),
    "calm_knees:task": ("mjwarp", 1000, 2),
    "tests.robots.test_events:EVERYTHING": ("mjwarp", 1000, 3),
}
OWN_KEYS = {
    "tests.robots.test_events:EVERYTHING": {"env.terrain_curriculum": True},
    "go1_walk_flat": {"env.terrain": "rough", "env.history": 3, "env.commands.seconds": [0.02, 0.06]},
}


@pytest.mark.parametrize("task", TASKS)
def test_a_graphed_step_equals_the_eager_one_with_fresh_random_numbers(task, monkeypatch):
    monkeypatch.setenv("SIMULATED_COMPILER", "trace")
    warp.set_device("cuda:0")
    simulator, length, graphs = TASKS[task]
    keys = {f"env.randomize.{name}": value for name, value in VARIED.items() if simulator == "mjwarp"}
    keys |= OWN_KEYS.get(task, {})
    monkeypatch.syspath_prepend(REPOSITORY / "docs/examples/robots")
    graphed, eager = (stepper(task, fast=fast, simulator=simulator, keys=keys) for fast in (True, False))
    assert {(how.compiled, how.cuda_graph) for _, how in graphed.prepare()} == {(True, True)}
    assert {(how.compiled, how.cuda_graph) for _, how in eager.prepare()} == {(False, False)}
    for made in (graphed, eager):
        made._environment.state["age"].copy_(length - torch.tensor([2, 4, 100]))

    found, layout = rows_of(graphed, [1, 2, 3]), graphed.layout
    assert torch.allclose(found, rows_of(eager, [1, 2, 3]), atol=1e-5)
    assert (found[[1, 3], [0, 1], layout.status] == ENDED).all()
    restarts = found[[2, 4], [0, 1], layout.before]
    assert not torch.equal(*restarts)
    assert not torch.equal(found[0, :, layout.action], found[1, :, layout.action])
    with counts.of_this_process() as used:
        graphed.step()
    assert (used["graph_launches"], used["waits"]) == (graphs, 0)
