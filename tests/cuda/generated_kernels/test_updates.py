import functools

import pytest
import torch

from mpstrain.config.registry import ALGORITHMS
from mpstrain.cuda import compiler
from tests.algorithms.agents import ROWS, rows, updater
from tests.cuda.generated_kernels.comparing import (
    GPU,
    differences,
    on_host,
    results_and_kernels,
    results_with_a_fault,
    shake,
)

# A fused kernel keeps in float32 what the eager code rounds to bfloat16, so that comparison is coarse.
TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2}


@functools.cache
def two_updates(algorithm, precision="float32", batch=ROWS, *, compiled):
    """The first trains the actor too."""
    # Dynamo keeps only a few versions of each stage. The graphs that were captured from them do not need it.
    torch.compiler.reset()
    algo = {"num_envs": 4, "use_symmetry": True, "batch_size": batch}
    optional_terms = {"smoothness": 0.5} if algorithm == "fastsac" else {}
    made = updater(algorithm, GPU, algo, use_compile=compiled, precision=precision, **optional_terms)
    agent, gather = made.agent, rows(2 * batch).to(GPU).detach
    shake(agent)
    start = {name: tensor.clone() for name, tensor in agent.state_dict().items()}
    made.prepare([gather])
    assert made.execution().compiled == made.execution().cuda_graph == compiled

    def work():
        agent.load_state_dict(start)
        made.train(gather, 0)
        # Adam's first steps hardly depend on a gradient's size, but its first moments do.
        gradients = {
            f"{name}.{number}": moment
            for name, optimizer in agent.optimizers().items()
            for number, moment in enumerate(optimizer._first)
        }
        return on_host(agent.state_dict() | gradients | made.metrics())

    return work


@pytest.mark.parametrize(
    ("algorithm", "precision"), [*((algorithm, "float32") for algorithm in ALGORITHMS), ("fastsac", "bfloat16")]
)
def test_the_kernels_of_an_update_compute_what_the_eager_code_does(algorithm, precision):
    expected = two_updates(algorithm, precision, compiled=False)()
    found, kernels = results_and_kernels(two_updates(algorithm, precision, compiled=True))
    assert len(kernels) > 10
    assert differences(found, expected, TOLERANCE[precision]) == {}


def test_so_do_those_of_a_large_batch_whose_sums_take_two_kernels(monkeypatch):
    monkeypatch.setattr(compiler, "_FEW_ROWS", 0)
    found, kernels = results_and_kernels(two_updates("fastsac", batch=128, compiled=True))
    assert len(kernels) > len(results_and_kernels(two_updates("fastsac", "float32", compiled=True))[1])
    assert differences(found, two_updates("fastsac", batch=128, compiled=False)(), TOLERANCE["float32"]) == {}


def test_a_fault_in_any_one_kernel_of_an_update_is_caught():
    expected, work = two_updates("sac", "float32", compiled=False)(), two_updates("sac", "float32", compiled=True)
    found, kernels = results_and_kernels(work)
    assert kernels
    assert not differences(found, expected, TOLERANCE["float32"])
    missed = [
        kernel.fn.__name__
        for kernel in kernels
        if not differences(results_with_a_fault(work, kernel), expected, TOLERANCE["float32"])
    ]
    assert missed == []
