import numpy as np
import pytest
import torch

from mpstrain.algorithms.networks import Normalizer
from mpstrain.algorithms.sac import Sac
from mpstrain.config.registry import ALGORITHMS
from mpstrain.replay.layout import GOES_ON
from mpstrain.replay.memory import Shape
from mpstrain.replay.pipelines import open_pipeline
from tests.algorithms.agents import LAYOUT, ROWS, rows, updater
from tests.testbed.drivers import counts

GPU, UPDATES = torch.device("cuda", 0), 3


class Training:
    """With three updates an iteration and the actor's at every second, there are two kinds of iteration."""

    def __init__(self, algorithm="sac", pipeline="gpu_resident", **params):
        self.updater = updater(
            algorithm, GPU, {"num_envs": 4, "updates_per_step": UPDATES, "use_symmetry": True}, **params
        )
        shape = Shape(LAYOUT, 4, 3, 1, UPDATES * ROWS)
        self.pipeline = open_pipeline(pipeline, shape, self.updater.agent.sampling(), 0, GPU)
        self.updater.prepare(self.pipeline.gathers)

    def iterate(self, iteration):
        chunk = rows(4, seed=iteration).numpy()[None]
        chunk[..., LAYOUT.status] = GOES_ON
        self.pipeline.commit(chunk)
        self.updater.agent.observe(chunk[..., LAYOUT.reward], np.ones((1, 4), bool))
        self.pipeline.prefetch(iteration)
        self.updater.train(self.pipeline.take(), iteration)

    def learned(self):
        """The losses of five iterations, and the state after them."""
        losses = [self.iterate(iteration) or self.updater.metrics() for iteration in range(5)]
        return losses, {name: tensor.cpu().tolist() for name, tensor in self.updater.agent.state_dict().items()}


@pytest.mark.parametrize("pipeline", ["gpu_resident", "cpu_pinned_double_buffer"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_graphed_iteration_equals_the_eager_one(algorithm, pipeline):
    graphed, eager = (Training(algorithm, pipeline, use_compile=fast, precision="auto") for fast in (True, False))
    assert (graphed.updater.execution().cuda_graph, eager.updater.execution().cuda_graph) == (True, False)
    assert graphed.learned() == eager.learned()


def test_an_iteration_is_one_graph_and_gets_fresh_noise():
    training, noises = Training(), []
    for iteration in range(4):
        with counts.of_this_process() as used:
            training.iterate(iteration)
        assert (used["graph_launches"], used["launches"]) == (1, 4), "besides: the chunk, the indices and the noise"
        noises.append(training.updater._noise.sum().item())
    assert len(set(noises)) == 4


def test_a_planted_rebinding_makes_the_graph_differ(monkeypatch):
    def observe(self, x):
        self.mean = self.mean.lerp(x.mean(dim=0), 0.5)

    monkeypatch.setattr(Normalizer, "observe", observe)
    assert Training("fastsac").learned() != Training("fastsac", use_compile=False).learned()


def test_a_planted_sync_leaves_the_updates_compiled_but_out_of_a_graph(monkeypatch):
    expected, follow = Training().learned(), Sac.update_targets
    monkeypatch.setattr(Sac, "update_targets", lambda self: (self.log_alpha.item(), follow(self)))
    training = Training()
    how = training.updater.execution()
    assert (how.compiled, how.cuda_graph) == (True, False)
    assert "synchronizing" in how.fallback
    assert training.learned() == expected
    with pytest.raises(RuntimeError, match="synchronizing"):
        Training(use_compile=True)


def test_if_compiling_fails_midway_the_eager_code_is_graphed_and_nothing_was_learned(monkeypatch):
    def stand_in_for_a_failing_compiler(stage, **_):
        def fail(*_):
            raise RuntimeError("no C compiler")

        return fail if stage.__name__ == "actor_loss" else stage

    expected = Training().learned()
    monkeypatch.setattr(torch, "compile", stand_in_for_a_failing_compiler)
    training = Training()
    how = training.updater.execution()
    assert (how.compiled, how.cuda_graph) == (False, True)
    assert how.fallback.startswith("Compiling failed")
    assert how.fallback.endswith("RuntimeError: no C compiler.")
    assert training.learned() == expected
    with pytest.raises(RuntimeError, match="no C compiler"):
        Training(use_compile=True)
