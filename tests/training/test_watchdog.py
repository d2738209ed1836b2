import queue

from mpstrain.mps.watch import Watch
from mpstrain.training import stopping


def test_a_main_thread_that_stops_making_progress_is_abandoned(monkeypatch):
    monkeypatch.setattr(stopping, "_HEAD_START_S", 0)
    abandoned = queue.Queue()
    guard = stopping.Watchdog(Watch(), abandoned.put)
    guard.start()
    guard.allow(0.1)
    assert abandoned.get(timeout=30).reason == "StallDeadline"
    guard.stop()
