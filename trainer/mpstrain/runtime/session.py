"""Carries out one attempt at a run, from its request to its summary. Nothing here imports torch before the probe."""

import faulthandler
import logging
import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mpstrain.contract.config.settings import TrainConfig, TrainRequest
from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.evidence import ProcessSharing
from mpstrain.contract.report.reasons import Reason
from mpstrain.host import shared_memory
from mpstrain.host.budget import Admission
from mpstrain.host.worker import Worker
from mpstrain.mps.watch import Watch
from mpstrain.results.run_files import RunConfig
from mpstrain.runtime import earlier_work, run_directory, run_log, settling
from mpstrain.runtime.collector.client import named_failures
from mpstrain.runtime.outcome import Outcome
from mpstrain.runtime.processes import START_UP_S, Processes, rerouted, start_processes
from mpstrain.runtime.reporter import Reporter
from mpstrain.runtime.signals import Interrupted, StopRequest
from mpstrain.runtime.watchdog import Watchdog

log = logging.getLogger(__name__)

# Before it has trained, a collector has nothing to lose, and may be deep in a compiler.
_LEAVE_AT_START_UP_S = 0.1


def train(
    request: TrainRequest,
    resumed: RunConfig | None,
    reporter: Reporter,
    stop: StopRequest,
    admit: Admission | None = None,
) -> int:
    """Makes the attempt, and returns its exit code. Raises MpstrainError if it is refused before it has a directory.

    `resumed` is the record of a run that the user asked to resume. It applies even if that run has no checkpoint yet.
    A member of a pack asks `admit` before it allocates its replay.
    """
    config = settling.check_request(request)
    with run_directory.claimed(config) as directory, ExitStack() as stack:
        earlier_work.refuse_to_start_over(directory.path)
        collector_output = stack.enter_context(run_log.kept_in(directory.path))
        log.info("run directory: %s", directory.path)
        outcome = Outcome(directory, reporter, ProcessSharing(configured=config.training.cuda_process_sharing))
        descriptor = shared_memory.create()
        # The main thread and the watchdog may both come to publish the outcome. The first keeps this lock.
        last_word = threading.Lock()
        with outcome.recording(stop), _named_errors():
            earlier_work.set_summary_aside(directory.path)
            processes = _start(config, descriptor, collector_output, outcome)
            with _blaming(processes.watch), _named_errors():
                stored = resumed or earlier_work.stored_config(directory.path)
                run_config, processes = _settle(request, stored, processes)
                outcome.evidence = processes.evidence
                _train(run_config, processes, descriptor, outcome, stop, admit, last_word)
        last_word.acquire()
        return outcome.publish()


def _start(config: TrainConfig, descriptor: int, collector_output: int, outcome: Outcome) -> Processes:
    """The first phase gives both processes their devices, with the proof of MPS if that was asked for."""

    def spawn() -> Worker:
        worker = Worker(pass_fds=(descriptor,), output=collector_output)
        outcome.on_exit(lambda: worker.close(_LEAVE_AT_START_UP_S))
        return worker

    with named_failures():
        processes = start_processes(config, spawn)
    outcome.on_exit(lambda: processes.collector.close(_LEAVE_AT_START_UP_S, processes.watch.evict))
    outcome.evidence = processes.evidence
    outcome.reporter.update(state="running", cuda_process_sharing=processes.evidence)
    if processes.evidence.validated:
        log.info("MPS is in effect: %s", processes.evidence.remarks())
    processes.watch.start()
    outcome.on_exit(processes.watch.stop)
    return processes


def _settle(request: TrainRequest, stored: RunConfig | None, processes: Processes) -> tuple[RunConfig, Processes]:
    """The second phase fills in every key. Only the collector imports the task, so it is asked for its defaults."""
    from mpstrain.runtime.collector.server import prepare_task

    config, origin = request.config(), settling.origin_of(stored)
    with named_failures():
        facts = processes.collector.call(prepare_task, config, processes.route, origin, timeout=START_UP_S)
        processes = rerouted(processes, config.routed_like(facts))
    simulator, gpu = processes.route.simulator, "cuda" in processes.route.learner_device
    return settling.settle(request, stored, simulator, gpu=gpu, facts=facts), processes


def _train(
    run_config: RunConfig,
    processes: Processes,
    descriptor: int,
    outcome: Outcome,
    stop: StopRequest,
    admit: Admission | None,
    last_word: threading.Lock,
) -> None:
    """Runs the other phases: start-up, the iterations, and the evaluation and export."""
    from mpstrain.runtime.training import Training

    watch = processes.watch

    def abandon(error: MpstrainError) -> None:
        # This runs on the watchdog's thread. The collector exits when it sees that this process has.
        faulthandler.dump_traceback()
        last_word.acquire()
        outcome.error = watch.loss() or error
        code = outcome.publish()
        # This comes last, because it wakes the main thread with a CUDA error.
        watch.evict(processes.collector.pid, os.getpid())
        os._exit(code)

    def should_stop() -> bool:
        # From the first iteration on there is work to lose, so a signal waits for a checkpoint.
        stop.deferred = True
        return bool(stop.signal or watch.lost)

    watchdog = Watchdog(watch, abandon)
    watchdog.start()
    # After a fault it also guards the clean-up, which may wait for a GPU that hangs.
    outcome.on_exit(watchdog.stop)
    training = Training(run_config, processes, descriptor, outcome, admit)
    training.train(should_stop, watchdog.allow)
    if lost := watch.loss():
        raise lost
    stop.deferred = False
    if stop.signal:
        training.wait_for_checkpoint()
        raise Interrupted
    watchdog.stop()
    training.finish()


@contextmanager
def _named_errors() -> Iterator[None]:
    try:
        yield
    except MpstrainError:
        raise
    except OSError as error:
        raise MpstrainError(Reason.STORAGE_FAILED, f"{error}. Check the room and rights there.") from None
    except Exception:
        raise MpstrainError(Reason.LEARNER_FAILED, f"the learner raised.\n{traceback.format_exc()}") from None


@contextmanager
def _blaming(watch: Watch) -> Iterator[None]:
    """Reports a failure as the loss of MPS, if MPS was lost.

    A lost server shows first as a CUDA error, a dead collector or a stall.
    """
    try:
        yield
    except MpstrainError as error:
        raise watch.loss() or error from None
