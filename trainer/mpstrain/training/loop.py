"""This schedule lets the collector and the learner overlap, and still gives the same result on every run.

Chunk k is collected with the weights after iteration k - 2, and batch k is drawn from chunks up to k - 1.
Timing never decides what is learned, so MPS, the pipeline and a resume change speed only.
"""

from collections.abc import Callable
from functools import partial

from mpstrain.host.process import Pending, Remote
from mpstrain.training.collector import Collected, Collector
from mpstrain.training.learner import Learner
from mpstrain.training.monitor import Tracker
from mpstrain.training.saver import Saver


def run(
    learner: Learner,
    collector: Remote[Collector],
    saver: Saver,
    tracker: Tracker,
    should_stop: Callable[[], bool],
) -> None:
    """Trains to the last iteration, and saves.

    Once `should_stop` is true it does one more iteration, whose chunk is already on its way, and saves that.
    """
    last = learner.last_iteration
    chunks: dict[int, Pending[Collected]] = {}
    collector_states: dict[int, Pending[bytes]] = {}

    def request_chunk(number: int) -> None:
        chunks[number] = collector.submit(Collector.collect, number, learner.random_until, tracker.logs_at(number))

    def request_what_follows(chunk: int) -> None:
        # The collector serves requests in order, so a checkpoint's state is taken between this chunk and the next.
        if chunk == last or saver.schedules(chunk):
            collector_states[chunk] = collector.submit(Collector.save)
        if chunk < last:
            request_chunk(chunk + 1)

    request_chunk(learner.iteration + 1)
    request_what_follows(learner.iteration + 1)
    learner.prefetch()
    learner.clock.start()
    while learner.iteration < last:
        iteration = learner.iteration + 1
        with tracker.timing("learner_train"):
            learner.train()
        with tracker.timing("learner_wait"):
            collected = chunks.pop(iteration).result()
        with tracker.timing("replay"):
            learner.commit()
        with tracker.timing("learner_train"):
            learner.publish_weights()
            last = min(last, iteration + 1 if should_stop() else learner.last_iteration)
            if iteration < last:
                request_what_follows(iteration + 1)
        tracker.end_iteration(collected)
        if state := collector_states.pop(iteration, None):
            with tracker.untimed():
                save = saver.save_last if iteration == last else saver.save
                save(partial(learner.checkpoint, state.result(), tracker.mean_return, tracker.peak))
