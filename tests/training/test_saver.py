"""When checkpoints are due, and what is left of one at each moment of its writing."""

import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpstrain.api.errors import MpstrainError
from mpstrain.config.request import Request
from mpstrain.replay.ring import Ring
from mpstrain.run import checkpoints, layout
from mpstrain.run.directory import RunDirectory
from mpstrain.training import saver as saving
from mpstrain.training.reporter import Reporter
from tests.algorithms.agents import LAYOUT
from tests.configs import plain, resolved
from tests.testbed.commands import wait_until


def steps(*values):
    return np.array(values, np.float32)[:, None, None] * np.ones((2, LAYOUT.width), np.float32)


@given(capacity=st.integers(1, 5), before=st.integers(1, 9), appends=st.lists(st.integers(0, 7), min_size=5))
def test_a_frozen_ring_reads_as_it_was_whatever_is_appended_meanwhile(capacity, before, appends):
    ring = Ring(LAYOUT, capacity, 2)
    ring.append(steps(*range(before)))
    expected, found = bytes(ring.memory(ring.filled)), b""
    frozen = ring.freeze()
    ring.append(steps(*[-1] * appends.pop()))
    for place, count in zip(frozen, [*appends, 0], strict=False):
        ring.append(steps(*[-1] * count))
        found += place
    assert found == expected
    assert not frozen._rescued


class Bench:
    """A saver with a clock that stands still, and a disk that holds back each replay until it is let go."""

    def __init__(self, path, monkeypatch):
        self.path, self.now, self.ring = path, 0.0, Ring(LAYOUT, 3, 2)
        self.ring.append(steps(1, 2, 3))
        self.disk_is_free, write = threading.Event(), checkpoints._write_synced

        def held_back(file, parts, go_on):
            while file.name == layout.REPLAY and not self.disk_is_free.wait(0.01):
                go_on()
            return write(file, parts, go_on)

        monkeypatch.setattr(checkpoints, "_write_synced", held_back)
        monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: self.now))

    def saver(self, interval=0, seconds=300, overlaps=True):
        keys = {"algo.save_interval": interval, "algo.save_interval_s": seconds, "training.keep_checkpoints": 1}
        config = plain("pendulum", keys=keys)
        return saving.Saver(config, RunDirectory(self.path), Reporter(), self.ring, overlaps=overlaps)

    def contents(self, iteration, takes_s=0):
        def take():
            self.now += takes_s
            return saving.Contents(SimpleNamespace(iteration=iteration, policy_sha256="0"), b"state", b"policy", None)

        return take

    def on_disk(self):
        return [(int(path.name[-9:]), checkpoints.has_replay(path)) for path in layout.checkpoints(self.path)]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    made = Bench(tmp_path, monkeypatch)
    yield made
    made.disk_is_free.set()


def test_training_goes_on_while_a_checkpoint_is_written_and_it_holds_the_ring_as_it_was(bench):
    saver, expected = bench.saver(), bytes(bench.ring.memory(3))
    saver.save(bench.contents(5))
    bench.ring.append(steps(4, 5, 6, 7))
    bench.now += 1000
    assert (bench.on_disk(), saver.schedules(6)) == ([], False)
    bench.disk_is_free.set()
    saver.wait()
    assert (checkpoints.resume_point(bench.path) / layout.REPLAY).read_bytes() == expected
    assert saver.schedules(7)


def test_the_clock_is_due_once_a_period_or_after_a_hundred_times_the_last_pause(bench):
    bench.disk_is_free.set()
    saver, due = bench.saver(overlaps=False), []
    for iteration in range(1, 2000):
        bench.now += 1
        if saver.schedules(iteration):
            due.append(iteration)
            saver.save(bench.contents(iteration, takes_s=10 if len(due) == 2 else 1))
    assert due == [300, 600, 1600, 1900]
    assert saver.stood_still_s == 13


def test_copying_the_ring_out_of_the_trainings_way_counts_as_a_pause_too(bench, monkeypatch):
    saver = bench.saver()
    saver.save(bench.contents(5))
    monkeypatch.setattr("mpstrain.replay.ring.time", SimpleNamespace(monotonic=itertools.count(step=2).__next__))
    bench.ring.append(steps(4, 5, 6))
    bench.disk_is_free.set()
    saver.wait()
    bench.now = 599
    assert (saver.stood_still_s, saver.schedules(6)) == (6, False)
    bench.now = 600
    assert saver.schedules(7)


def test_with_no_memory_for_a_copy_of_the_ring_it_writes_at_once(bench, monkeypatch):
    monkeypatch.setattr(saving.resources, "free_memory", lambda: 2**20)
    threading.Timer(0.2, bench.disk_is_free.set).start()
    bench.saver().save(bench.contents(5))
    assert bench.on_disk() == [(5, True)]


def test_a_stop_overtakes_a_slow_checkpoint_saves_the_networks_first_and_prunes_last(bench):
    saver = bench.saver()
    bench.disk_is_free.set()
    saver.save(bench.contents(1))
    saver.wait()
    bench.disk_is_free.clear()
    saver.save(bench.contents(5))
    saver.save_last(bench.contents(9))
    assert bench.on_disk() == [(9, False), (1, True)]
    assert checkpoints.resume_point(bench.path) == saver.newest
    bench.disk_is_free.set()
    saver.wait()
    assert bench.on_disk() == [(9, True)]


def test_a_directory_that_is_renamed_in_the_middle_of_a_write_gets_the_whole_checkpoint(tmp_path, monkeypatch):
    bench = Bench(tmp_path / "run", monkeypatch)
    saver = bench.saver()
    saver.save(bench.contents(5))
    wait_until(lambda: list(bench.path.glob("checkpoints/.partial/policy*")), "the write to begin", interval=0.01)
    bench.path = bench.path.rename(tmp_path / "renamed")
    bench.disk_is_free.set()
    saver.wait()
    assert (bench.on_disk(), saver.newest.parents[1]) == ([(5, True)], bench.path)
    assert not (tmp_path / "run").exists()


def test_pruning_spares_a_links_target_and_what_the_user_put_in_a_checkpoint(bench, tmp_path_factory):
    bench.disk_is_free.set()
    saver, archive = bench.saver(overlaps=False), tmp_path_factory.mktemp("archive") / "first"
    saver.save(bench.contents(1))
    link = saver.newest
    link.rename(archive)
    link.symlink_to(archive)
    saver.save(bench.contents(2))
    (saver.newest / "play.mp4").write_text("mine")
    saver.save(bench.contents(3))
    assert (bench.on_disk(), checkpoints.has_replay(archive), (archive / "replay.bin").exists()) == ([(3, True)], 1, 1)
    assert [path.read_text() for path in bench.path.glob("checkpoints/kept-from-iteration-000000002-*/*")] == ["mine"]


@pytest.mark.parametrize(("interval", "has_replay"), [(0, False), (1000, True)])
def test_a_completed_run_waits_for_a_slow_replay_only_if_it_saves_by_count(bench, interval, has_replay):
    saver = bench.saver(interval)
    saver.save_last(bench.contents(9))
    threading.Timer(1, bench.disk_is_free.set).start()
    saver.conclude()
    assert bench.on_disk() == [(9, has_replay)]


def test_a_write_that_fails_in_the_background_ends_the_run(bench):
    saver = bench.saver()
    (bench.path / layout.CHECKPOINTS).write_text("a file where the folder should be")
    saver.save(bench.contents(5))
    saver._writing.exception()
    with pytest.raises(MpstrainError, match="StorageFailed"):
        saver.schedules(6)


@pytest.mark.parametrize(
    ("simulator", "gpu", "given", "expected"),
    [
        ("mjwarp", True, {}, (0, 300, "gpu_resident")),
        ("mjwarp", True, {"algo.save_interval": 500}, (500, None, "gpu_resident")),
        (
            "mjwarp",
            True,
            {"training.replay_pipeline": "cpu_pinned_double_buffer"},
            (0, 300, "cpu_pinned_double_buffer"),
        ),
        ("mujoco", True, {}, (0, 300, "cpu_pinned_double_buffer")),
        ("mjwarp", False, {}, (0, 300, "cpu_pinned_double_buffer")),
    ],
)
def test_a_robot_saves_by_the_clock_and_keeps_replay_on_the_gpu_that_simulates_it(simulator, gpu, given, expected):
    config = resolved(Request("g1_walk_flat", overrides=given), None, simulator, gpu=gpu)
    assert (config.algo.save_interval, config.algo.save_interval_s, config.training.replay_pipeline) == expected
