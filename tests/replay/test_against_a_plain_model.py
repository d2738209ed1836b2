"""The ring, the samplers and both pipelines, held against a list of every step that was ever written."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mpstrain.api.errors import InputError, MpstrainError
from mpstrain.env import EnvSpec
from mpstrain.replay import memory, streams
from mpstrain.replay.layout import DROPPED, ENDED, GOES_ON, RowLayout
from mpstrain.replay.memory import Shape
from mpstrain.replay.pipelines import open_pipeline
from mpstrain.replay.ring import Ring, Sampler, Sampling

# An observation is its step and its world.
LAYOUT = RowLayout(EnvSpec(obs_dim=2, action_low=[-1], action_high=[1]))
NAMES = ("cpu_pinned_double_buffer", "gpu_resident")
CPU, GAMMA = torch.device("cpu"), 0.9


def make_step(time, worlds, random):
    status = random.choice([GOES_ON, ENDED, DROPPED], worlds, p=[0.7, 0.2, 0.1])
    status[0] %= DROPPED
    alive = (status == GOES_ON) | (random.random(worlds) < 0.5)
    return np.array(
        [[time, w, 0, random.random(), alive[w], status[w], time + 0.5, w] for w in range(worlds)], np.float32
    )


def plain_target(history, time, world, n_step):
    reward, taken = 0.0, 0
    for step in history[time : time + n_step]:
        if step[world, LAYOUT.status] == DROPPED:
            break
        last = step[world]
        reward += GAMMA**taken * last[LAYOUT.reward]
        taken += 1
        if last[LAYOUT.status] == ENDED:
            break
    return [reward, GAMMA**taken * last[LAYOUT.alive], *last[LAYOUT.after]]


@given(
    capacity=st.integers(1, 7),
    worlds=st.integers(1, 3),
    chunk_steps=st.integers(1, 9),
    fetches=st.lists(st.booleans(), min_size=1, max_size=8),
    n_step=st.integers(1, 4),
    age_decay=st.none() | st.integers(1, 5),
    seed=st.integers(0, 99),
)
def test_both_pipelines_give_the_batches_of_a_plain_model(
    capacity, worlds, chunk_steps, fetches, n_step, age_decay, seed
):
    shape, sampling = Shape(LAYOUT, worlds, capacity, chunk_steps, 12), Sampling(GAMMA, n_step, age_decay)
    both = [open_pipeline(name, shape, sampling, seed, CPU) for name in NAMES]
    random, history, held = np.random.default_rng(seed), [], []
    for iteration, fetch in enumerate([*fetches, True]):
        history += [make_step(len(history) + i, worlds, random) for i in range(chunk_steps)]
        for pipeline in both:
            pipeline.commit(np.stack(history[-chunk_steps:]))
            if fetch:
                pipeline.prefetch(iteration)
        assert all(torch.equal(rows, copy) for rows, copy in held), "a batch changed while it was in use"
        if not fetch:
            continue
        held = [(rows, rows.clone()) for rows in (pipeline.take()() for pipeline in both)]
        assert torch.equal(held[0][0], held[1][0])
        batch = LAYOUT.unpack(held[0][0], GAMMA)
        for row, (time, world) in enumerate(batch.obs.long().tolist()):
            assert len(history) - capacity <= time < len(history)
            assert history[time][world, LAYOUT.status] != DROPPED
            found = [batch.reward[row], batch.discount[row], *batch.next_obs[row]]
            assert np.allclose(found, plain_target(history, time, world, n_step), atol=1e-6)


@pytest.mark.parametrize("age_decay", [None, 4])
@pytest.mark.parametrize("written", [5, 19])
def test_rows_are_drawn_by_their_age_in_vector_steps(age_decay, written):
    ring = Ring(LAYOUT, 8, 3)
    ring.append(
        np.arange(written, dtype=np.float32)[:, None, None] * np.eye(1, LAYOUT.width, dtype=np.float32)
        + np.zeros((3, 1))
    )
    picks = Sampler(ring, Sampling(GAMMA, 1, age_decay, 0.1), 0).pick(200_000, 0)
    weights = np.array([max(0.1, 1 - age / age_decay) if age_decay else 1 for age in range(min(written, 8))])
    ages = written - 1 - ring.rows[picks, 0].astype(int)
    assert np.allclose(np.bincount(ages) / len(picks), weights / weights.sum(), atol=0.005)
    assert np.allclose(np.bincount(picks % 3) / len(picks), 1 / 3, atol=0.005)


def test_a_ring_of_dropped_rows_is_a_named_failure():
    ring = Ring(LAYOUT, 2, 2)
    ring.append(np.full((1, 2, LAYOUT.width), DROPPED, np.float32))
    with pytest.raises(MpstrainError, match="NonFinite"):
        Sampler(ring, Sampling(GAMMA), 0).pick(4, 0)


def test_restarted_episodes_end_every_chain():
    ring = Ring(LAYOUT, 4, 1)
    ring.append(np.zeros((1, 1, LAYOUT.width), np.float32))
    ring.cut_episodes()
    ring.append(np.zeros((2, 1, LAYOUT.width), np.float32))
    assert Sampler(ring, Sampling(GAMMA, 3), 0).chain(np.array([0, 1])).last.tolist() == [0, 2]


def test_a_resident_copy_that_would_not_fit_the_device_is_refused_with_its_bytes(monkeypatch):
    monkeypatch.setattr(streams, "free_bytes", lambda _: 150 * 2**20)
    shape = Shape(LAYOUT, 1024, 1024, 1, 16)
    assert open_pipeline(NAMES[0], shape, Sampling(GAMMA), 0, CPU).ring.steps.nbytes == 32 * 2**20
    with pytest.raises(InputError, match=r"167,772,672 bytes.*157,286,400 are free.*cpu_pinned_double_buffer"):
        open_pipeline(NAMES[1], shape, Sampling(GAMMA), 0, CPU)


def test_on_metal_the_ring_and_its_copy_must_fit_together(monkeypatch):
    shape, metal = Shape(LAYOUT, 1024, 1024, 1, 16), torch.device("mps")
    monkeypatch.setattr(streams, "free_bytes", lambda _: 180 * 2**20)
    monkeypatch.setattr(memory.resources, "free_memory", lambda: 180 * 2**20)
    memory.refuse_what_does_not_fit(shape, torch.device("cuda"), 0, resident=True)
    memory.refuse_what_does_not_fit(shape, metal, 0, resident=False)
    with pytest.raises(InputError, match="of host memory"):
        memory.refuse_what_does_not_fit(shape, metal, 0, resident=True)
