"""Each robot's task as it is by default, with FastSAC's actor. The physics is MuJoCo Warp's, on the CPU."""

import functools

import pytest
import torch
import warp
from torch._inductor import config

from mpstrain.env import Context
from mpstrain.replay.layout import ENDED
from mpstrain.tasks.loader import build_environment
from mpstrain.training.stepper import Stepper
from tests.configs import plain
from tests.cuda.generated_kernels.comparing import (
    GPU,
    differences,
    on_host,
    results_and_kernels,
    results_with_a_fault,
    shake,
)

WORLDS, TOLERANCE = 3, 1e-4


@functools.cache
# Inductor's own random numbers are not those of the eager code, so the kernels are given torch's.
@config.patch(fallback_random=True)
def four_steps(task, *, compiled):
    """The policy takes two, and two are taken at random. Two worlds reach the end of an episode, and start anew."""
    torch.compiler.reset()
    warp.set_device("cuda:0")
    keys = {"algo.num_envs": WORLDS, "algo.algo_params.actor_layers": [8], "algo.algo_params.use_compile": compiled}
    settings = plain(task, "fastsac", "mjwarp", keys)
    torch.manual_seed(0)
    context = Context(num_envs=WORLDS, seed=0, device=GPU, simulator="mjwarp")
    environment = build_environment(task, settings.env, context)
    stepper = Stepper(settings, environment, GPU)
    shake(stepper.policy)
    assert {(how.compiled, how.cuda_graph) for _, how in stepper.prepare()} == {(compiled, compiled)}
    environment.state["age"].copy_(environment._episode_steps - torch.tensor([2, 3, 100]))
    go_back, layout = stepper._keep_state(), stepper.layout
    parts = {name: getattr(layout, name) for name in ("before", "action", "reward", "alive", "status", "after")}

    @torch.no_grad()
    def work():
        go_back()
        stepper.seed(1)
        results = {}
        for step in range(4):
            stepper.act_at_random(step >= 2)
            # A metric is NaN while it applies to no world.
            metrics = {name: metric.nan_to_num(-1) for name, metric in stepper.step().items()}
            made = metrics | {name: stepper.rows[:, columns] for name, columns in parts.items()}
            results |= {f"{name} of step {step}": tensor for name, tensor in on_host(made).items()}
        return results | on_host(environment.state_dict() | stepper.window.take_means())

    return work


@pytest.mark.parametrize("task", ["g1_walk_flat", "go1_walk_flat", "g1_motion_tracking"])
def test_the_kernels_of_a_step_compute_what_the_eager_code_does(task):
    expected = four_steps(task, compiled=False)()
    assert expected["status of step 1"][0] == expected["status of step 2"][1] == ENDED
    found, kernels = results_and_kernels(four_steps(task, compiled=True))
    assert len(kernels) > 10
    assert differences(found, expected, TOLERANCE) == {}


def test_a_fault_in_the_first_or_the_last_kernel_of_a_step_is_caught():
    expected, work = four_steps("go1_walk_flat", compiled=False)(), four_steps("go1_walk_flat", compiled=True)
    found, (first, *_, last) = results_and_kernels(work)
    assert not differences(found, expected, TOLERANCE)
    assert differences(results_with_a_fault(work, first), expected, TOLERANCE)
    assert differences(results_with_a_fault(work, last), expected, TOLERANCE)
