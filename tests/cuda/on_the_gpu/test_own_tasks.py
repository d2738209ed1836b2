"""A user's task gives the same rows however it has to run, and the manifest says how that was."""

import sys

import numpy as np
import pytest
import torch

from tests.cuda.steppers import rows_of, stepper
from tests.testbed.cache import REPOSITORY

sys.path.append(str(REPOSITORY / "docs/examples/reach"))
from reach_task import Reach


class Undeclared(Reach):
    capturable = False


class Rebinds(Reach):
    def step(self, action):
        self.position = self.position * 0.9
        return super().step(action)


class RebindsInAHelper(Reach):
    def __init__(self, context):
        super().__init__(context)
        self.memory = {"last": [self.position]}

    def step(self, action):
        self.memory["last"][0] = action
        return super().step(action)


class Counts(Reach):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


class DrawsWithNumpy(Reach):
    def __init__(self, context):
        super().__init__(context)
        self.dice = np.random.default_rng(0)

    def step(self, action):
        return super().step(action * (self.dice.random() < 2))


class Syncs(Reach):
    def reset(self, mask):
        mask.any().item()
        return super().reset(mask)


class SyncsTheDevice(Reach):
    def step(self, action):
        torch.cuda.synchronize()
        return super().step(action)


class Uploads(Reach):
    def step(self, action):
        return super().step(action * torch.tensor([1.0, 0.5], device=action.device))


class RebindsWhenLoaded(Reach):
    def load_state_dict(self, state):
        self.position, self.age = state["position"].cuda(), state["age"].cuda()


@pytest.mark.parametrize(
    ("task", "graphs", "reason"),
    [
        (Reach, (True, True), None),
        (RebindsWhenLoaded, (True, True), None),
        (Undeclared, (True, False), "`capturable` is False"),
        (Rebinds, (True, False), "Each step changes self.position in Python"),
        (RebindsInAHelper, (True, False), "self.memory['last'][0]"),
        (Counts, (True, False), "self.steps"),
        (DrawsWithNumpy, (True, False), "self.dice"),
        (Syncs, (False, False), "synchronizing"),
        (Uploads, (False, False), "synchronizing"),
        (SyncsTheDevice, (False, False), "Capturing failed at test_own_tasks.py:"),
    ],
)
def test_it_runs_as_fast_as_it_safely_can(task, graphs, reason):
    tried, eager = (stepper(f"{__name__}:{task.__name__}", fast=fast) for fast in (None, False))
    how = tried.prepare()
    assert (how.actor.cuda_graph, how.task.cuda_graph) == graphs
    assert reason in how.task.fallback if reason else how.task.fallback is None
    assert torch.equal(rows_of(tried, [1, 2]), rows_of(eager, [1, 2]))


class DrawsItsOwn(Reach):
    def __init__(self, context):
        super().__init__(context)
        self.random = torch.Generator(context.device).manual_seed(0)

    def step(self, action):
        return super().step(torch.empty_like(action).normal_(generator=self.random))


def test_a_task_that_cannot_be_compiled_is_still_graphed_and_its_own_generator_moves_on(monkeypatch):
    monkeypatch.setenv("SIMULATED_COMPILER", "trace")
    made = stepper(f"{__name__}:DrawsItsOwn", fast=None)
    how = made.prepare().task
    assert (how.compiled, how.cuda_graph, how.fallback[:16]) == (False, True, "Compiling failed")
    rows = rows_of(made, [1, 2])
    moves = rows[:, 0, made.layout.after] - rows[:, 0, made.layout.before]
    assert len(moves.round(decimals=4).unique(dim=0)) == 4
