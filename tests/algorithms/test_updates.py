"""An iteration's updates on the CPU. tests/cuda/ has them on the simulated GPU."""

import itertools

import pytest
import torch

from mpstrain.config.registry import ALGORITHMS
from mpstrain.cuda.device import choose_matmul_kernels
from mpstrain.replay.ring import Sampling
from tests.algorithms.agents import LAYOUT, ROWS, rows, updater


@torch.library.register_fake("aten::_fused_adamw_.tensor_lr")
def _(parameters, *lists, lr, **_):
    """torch has a meta kernel only for a learning rate that is a number."""
    assert {tensor.device.type for tensor in itertools.chain([lr], parameters, *lists)} == {"meta"}


def weights(made):
    return torch.cat([tensor.flatten() for tensor in made.agent.policy.state_dict().values()])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_update_needs_no_value_and_no_cpu_tensor(algorithm):
    made = updater(algorithm, "meta", {"use_symmetry": True})
    made.train(lambda: rows().to("meta"), 1)
    assert made.count == 2


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_update_compiles_with_no_graph_break_to_what_it_does_eagerly(algorithm, monkeypatch):
    torch.compiler.reset()
    graphs, compile_for_real = [], torch.compile

    def without_generating_code(stage, **options):
        assert options["fullgraph"]
        graphs.append(stage.__name__)
        return compile_for_real(stage, backend="aot_eager", **options)

    monkeypatch.setattr(torch, "compile", without_generating_code)
    fast, plain = updater(algorithm, use_compile=True), updater(algorithm)
    batch = rows()
    gather = batch.detach
    fast.prepare([gather])
    for iteration in range(3):
        batch.copy_(rows(seed=iteration))
        with torch.compiler.set_stance("fail_on_recompile"):
            for made in (fast, plain):
                made.train(gather, iteration)
    assert len(graphs) == len(set(graphs)) >= 2
    assert {"critic_loss", "actor_loss"} <= set(graphs)
    assert fast.execution().compiled
    assert fast.metrics() == pytest.approx(plain.metrics(), rel=1e-3)
    assert torch.allclose(weights(fast), weights(plain), atol=1e-3)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_bfloat16_stays_near_float32_and_keeps_its_state_in_float32(algorithm):
    low, full = updater(algorithm, precision="bfloat16"), updater(algorithm)
    for made in (low, full):
        made.train(lambda: rows(), 1)
    assert low.metrics() != full.metrics()
    assert low.metrics() == pytest.approx(full.metrics(), rel=0.1, abs=0.1)
    assert torch.bfloat16 not in {tensor.dtype for tensor in low.agent.state_dict().values()}


def test_the_faster_float32_products_of_large_networks_are_still_float32():
    a, b = torch.randn(2, 2, 256, 256)
    choose_matmul_kernels(torch.device("cpu"), 10**9)
    found = a @ b
    choose_matmul_kernels(torch.device("cpu"), 0)
    assert torch.allclose(found.double(), a.double() @ b.double(), atol=1e-3)


def test_symmetry_adds_the_mirror_of_each_row():
    made, seen = updater("sac", algo={"use_symmetry": True, "updates_per_step": 1}), []
    made.agent.update = lambda batch, *_: seen.append(batch) or {}
    made.train(lambda: rows(ROWS), 1)
    plain = LAYOUT.unpack(rows(ROWS), 0.99)
    assert torch.equal(seen[0].obs[:ROWS], plain.obs)
    assert torch.equal(seen[0].next_obs[ROWS:], plain.next_obs[:, [1, 0, 2]] * torch.tensor([1, 1, -1]))
    assert torch.equal(seen[0].critic_obs[ROWS:], plain.critic_obs[:, [0, 1, 3, 2]] * torch.tensor([1, -1, 1, 1]))
    assert torch.equal(seen[0].action[ROWS:], -plain.action.flip(1))
    assert torch.equal(seen[0].reward[ROWS:], plain.reward)


def test_each_update_gets_the_mirror_of_its_own_rows():
    made, seen = updater("sac", algo={"use_symmetry": True, "updates_per_step": 3}), []
    made.agent.update = lambda batch, *_: seen.append(batch) or {}
    made.train(lambda: rows(3 * ROWS), 1)
    for batch, own in zip(seen, rows(3 * ROWS).split(ROWS), strict=True):
        plain = LAYOUT.unpack(own, 0.99)
        assert torch.equal(batch.action, torch.cat((plain.action, -plain.action.flip(1))))
        assert torch.equal(batch.discount, plain.discount.repeat(2))


def test_warpsac_is_flashsac_with_its_own_sampling_order_and_switches():
    variants = {
        "flashsac": updater("flashsac"),
        "warpsac": updater("warpsac"),
        "free weights": updater("warpsac", normalize_weights=False),
        "one critic": updater("warpsac", single_critic=True),
    }
    for made in variants.values():
        made.train(lambda: rows(), 1)
    assert len({made.metrics()["actor"] for made in variants.values()}) == 4
    assert variants["warpsac"].agent.sampling() == Sampling(0.99, 3, 2000, 0.1)
    assert variants["flashsac"].agent.sampling() == Sampling(0.99)
