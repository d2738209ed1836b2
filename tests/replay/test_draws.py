"""Which rows the sampler draws from one iteration to the next, and after a resume."""

import numpy as np
import pytest

from mpstrain.env import EnvSpec
from mpstrain.replay.layout import DROPPED, RowLayout
from mpstrain.replay.ring import Ring, Sampler, Sampling

LAYOUT = RowLayout(EnvSpec(obs_dim=1, action_low=[-1], action_high=[1]))
STEPS, WORLDS = 8, 4


@pytest.mark.parametrize("age_decay", [None, 4])
def test_a_draw_changes_with_the_seed_and_the_iteration_and_not_with_earlier_draws(age_decay):
    ring, sampling = Ring(LAYOUT, STEPS, WORLDS), Sampling(0.9, age_decay=age_decay)
    ring.append(np.zeros((STEPS, WORLDS, LAYOUT.width), np.float32))
    samplers = [Sampler(ring, sampling, seed) for seed in (0, 1)]
    draws = [tuple(sampler.pick(64, iteration)) for sampler in samplers for iteration in range(3)]
    assert len(set(draws)) == 6
    assert tuple(Sampler(ring, sampling, 0).pick(64, 2)) == draws[2]


def test_rows_that_were_dropped_before_a_checkpoint_are_not_drawn_after_it():
    steps = np.zeros((STEPS, WORLDS, LAYOUT.width), np.float32)
    steps[2, 1, LAYOUT.status] = DROPPED
    saved, resumed = Ring(LAYOUT, STEPS, WORLDS), Ring(LAYOUT, STEPS, WORLDS)
    saved.append(steps)
    resumed.memory(STEPS)[:] = saved.memory(STEPS)
    resumed.restored(saved.written)
    drawn = set(Sampler(resumed, Sampling(0.9), 0).pick(2000, 0).tolist())
    assert drawn == set(range(STEPS * WORLDS)) - {2 * WORLDS + 1}
