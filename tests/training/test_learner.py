import pytest
import torch

from mpstrain.api.errors import InputError
from mpstrain.config.request import Request
from mpstrain.host import shared_memory
from mpstrain.replay import streams
from mpstrain.run.directory import RunDirectory
from mpstrain.training.learner import Learner
from tests.algorithms.agents import SPEC
from tests.configs import resolved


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
