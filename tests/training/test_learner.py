from dataclasses import replace

import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.config.request import Request
from mpstrain.host import shared_memory
from mpstrain.replay import streams
from mpstrain.run.directory import RunDirectory
from mpstrain.training.learner import Learner
from tests.algorithms.agents import SPEC
from tests.configs import plain, resolved


def learner_with(free_bytes, folder, monkeypatch, given=None):
    monkeypatch.setattr(streams, "free_bytes", lambda _: free_bytes)
    run = resolved(Request("g1_walk_flat", overrides=given or {}), None, "mjwarp", gpu=True)
    return Learner(run, SPEC, torch.device("cpu"), shared_memory.create(), RunDirectory(folder / str(free_bytes)))


@pytest.mark.parametrize(("free_gib", "expected"), [(8, "gpu_resident"), (2, "cpu_pinned_double_buffer")])
def test_a_recipe_keeps_replay_on_the_gpu_only_where_that_leaves_room(tmp_path, monkeypatch, free_gib, expected):
    made = learner_with(free_gib * 2**30, tmp_path, monkeypatch)
    assert made.pipeline.name == made.config.values["training.replay_pipeline"] == expected


def test_a_pipeline_that_the_user_named_is_used_or_refused(tmp_path, monkeypatch):
    named = {"training.replay_pipeline": "gpu_resident"}
    assert learner_with(2 * 2**30, tmp_path, monkeypatch, named).pipeline.name == "gpu_resident"
    with pytest.raises(InputError, match="InsufficientMemory"):
        learner_with(20 * 2**20, tmp_path, monkeypatch, named)


def test_a_time_limit_sets_the_learning_rate_and_ends_the_run(tmp_path):
    keys = {"training.max_minutes": 1, "algo.algo_params.final_rate_share": 0.2, "algo.algo_params.learning_rate": 1}
    config = plain("pendulum", "fastsac", None, keys | {"algo.max_iterations": 10**6, "algo.learning_starts": 1})
    made = Learner(config, SPEC, torch.device("cpu"), shared_memory.create(), RunDirectory(tmp_path))
    for seconds, rate, last in ((0, 1, 10**6), (30, 0.6, 10**6), (61, 0.2, 5)):
        made.clock.earlier_seconds = seconds
        made.train()
        with made.channel.ingress.writing():
            pass
        made.commit()
        assert (float(made.updater.agent.actor_optimizer.rate), made.last_iteration) == (pytest.approx(rate), last)


def test_smoothness_is_refused_where_it_would_have_no_effect(tmp_path):
    config, spec = (
        plain("pendulum", "fastsac", None, {"algo.algo_params.smoothness": 1}),
        replace(SPEC, last_action=None),
    )
    with pytest.raises(InputError, match="smoothness has no effect"):
        Learner(config, spec, torch.device("cpu"), shared_memory.create(), RunDirectory(tmp_path))
