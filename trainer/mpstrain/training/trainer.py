"""A `Trainer` owns one attempt at a run. `Trainer.run` lists its steps, and they follow here in that order.

Nothing may import torch before the probe, so the steps after it import their parts themselves.
"""

import contextlib
import faulthandler
import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mpstrain.api.errors import InputError, MpstrainError, ProbeRefused, Reason
from mpstrain.api.report import NOT_CAPTURABLE, ProcessSharing
from mpstrain.config.config import Config, WorkingDirectory
from mpstrain.config.request import Request
from mpstrain.config.resolve import TaskFacts, check_here, resolve
from mpstrain.config.schema import Training
from mpstrain.cuda import routing
from mpstrain.host import resources, shared_memory
from mpstrain.host.process import START_UP_S, Remote, Worker, WorkerDied, WorkerFailed, WorkerStuck, preload
from mpstrain.mps import probe
from mpstrain.mps.watch import Watch
from mpstrain.run import directory as directories
from mpstrain.run import layout, trust
from mpstrain.run.pack import Membership
from mpstrain.training.outcome import Measurements, Outcome
from mpstrain.training.reporter import Reporter
from mpstrain.training.stopping import Interrupted, StopRequest, Watchdog

if TYPE_CHECKING:
    from mpstrain.run.snapshot import Header

log = logging.getLogger(__name__)

# More threads than this slow a small network's update down.
_MAX_LEARNER_THREADS = 8
# Before it has trained, a collector has nothing to lose, and may be deep in a compiler.
_LEAVE_AT_START_UP_S = 0.1
# A collector that has work in flight gets this long to finish it and leave the GPU.
_LEAVE_S = 10.0


class Trainer:
    """This process is the learner. Each step registers with the outcome whatever must be undone at the end."""

    def __init__(
        self,
        request: Request,
        reporter: Reporter,
        stop: StopRequest,
        *,
        resumed: Config | None = None,
        pack: Membership | None = None,
        admit: resources.Admission | None = None,
    ) -> None:
        """`resumed` is the run that `--resume` names, which counts even if it has no checkpoint yet.

        A member of a pack asks `admit` before it allocates its replay.
        """
        self._request, self._reporter, self._stop = request, reporter, stop
        self._resumed, self._pack, self._admit = resumed, pack, admit
        self._watch = Watch()
        # The main thread and the watchdog may both come to publish the outcome. The first keeps this lock.
        self._last_word = threading.Lock()

    def run(self) -> int:
        """Returns the attempt's exit code. Raises MpstrainError if it is refused before it has a directory."""
        seed = check_here(self._request)["algo.seed"]
        with directories.claim(self._request) as self._directory:
            directories.refuse_to_start_over(self._directory.path)
            with directories.logging_to(
                self._directory.path, lambda: self._directory.is_taken_over
            ) as collector_output:
                log.info("run directory: %s", self._directory.path)
                asked = ProcessSharing(configured=self._request.training.cuda_process_sharing)
                self._outcome = Outcome(self._directory, self._reporter, asked)
                with self._outcome.recording(self._stop), self._blaming_a_lost_server(), _named_errors():
                    if not self._directory.has_earlier_work:
                        self._directory.take_over()
                    self._probe(collector_output)
                    config = self._resolve(seed)
                    self._build(config)
                    header = self._restore()
                    self._compile()
                    self._record()
                    self._loop(header)
                    self._finish()
                self._last_word.acquire()
                return self._outcome.publish()

    def _probe(self, collector_output: int) -> None:
        """Starts the collector's process, and gives both processes their devices, with proof if MPS was asked for."""
        request, outcome = self._request, self._outcome
        self._shared_memory = shared_memory.create()

        def spawn() -> Worker:
            worker = Worker(pass_fds=(self._shared_memory,), output=collector_output)
            outcome.on_exit(lambda: worker.close(_LEAVE_AT_START_UP_S))
            return worker

        # numpy would start a thread for each of the node's cores.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        proof = None
        if request.training.cuda_process_sharing == "mps":
            proof = probe.prove(request.training, request.simulator_for(cuda=True), spawn)
            proof.watch.evict_if_orphaned(proof.collector)
        self._worker = proof.collector if proof else spawn()
        preloading = self._worker.submit(preload, "mpstrain.training.collector")
        from mpstrain.cuda import compiler, device

        threads, self._collector_threads = share_threads(request.training)
        compiler.limit_workers(threads)
        self._route = routing.route(request, routing.choose_learner_device(request.training, device.available))
        preloading.result()
        try:
            self._device = device.use_device(self._route.learner_device, threads=threads)
        except MpstrainError as error:
            if proof:
                raise proof.watch.loss() or ProbeRefused(error.reason, error.message, proof.evidence) from None
            raise
        self._worker.submit(routing.bind, self._route).result()

        if proof:
            self._watch, outcome.evidence = proof.watch, proof.evidence
            log.info("MPS is in effect: %s", proof.evidence.remarks())
        else:
            outcome.evidence = probe.observe(self._route.learner_device, self._route.collector_device, self._worker)
            if outcome.evidence.effective:
                pipe = outcome.evidence.control_pipe
                log.warning("this run did not ask for MPS, but is under the daemon at %s.", pipe)
        outcome.on_exit(lambda: self._worker.close(_LEAVE_AT_START_UP_S, self._watch.evict))
        self._reporter.update(state="running", cuda_process_sharing=outcome.evidence)
        self._watch.start()
        outcome.on_exit(self._watch.stop)

    def _resolve(self, seed: int) -> Config:
        """Fills in every key. Only the collector imports the task, so it is asked what the task says of itself."""
        from mpstrain.run import inputs
        from mpstrain.training.collector import Collector

        task, path, first = self._request.task, self._directory.path, self._route
        stored = self._resumed or directories.previous_config(path)
        files = inputs.for_training(task, path, stored, self._pack)
        if files.recorded and files.recorded.copies:
            log.info("the robot and any clips come from %s. An edit of the originals is for a new run.", files.folder)
        self._collector = Remote(self._worker, partial(Collector, task, seed, first, files))
        self._collector.made.result()
        facts = self._collector.submit(Collector.facts).result()
        config, self._route = _resolved(self._request, stored, facts, files.started_in, first.learner_device)
        # A user's robot task can say which simulator it needs only once it is imported.
        if self._route != first:
            self._worker.submit(routing.bind, self._route).result()
        if self._route.collector_device != first.collector_device:
            self._outcome.evidence = probe.observe(first.learner_device, self._route.collector_device, self._worker)
        return config

    def _build(self, config: Config) -> None:
        """Builds the task in the collector's process, and the agent and its replay in this one."""
        from mpstrain.cuda import compiler
        from mpstrain.replay import memory
        from mpstrain.run import checkpoints
        from mpstrain.training.collector import Collector
        from mpstrain.training.learner import Learner
        from mpstrain.training.saver import Saver

        outcome, on_cuda = self._outcome, self._device.type == "cuda"
        self._watchdog = Watchdog(self._watch, self._abandon)
        self._watchdog.start()
        # After a fault it also guards the clean-up, which may wait for a GPU that hangs.
        outcome.on_exit(self._watchdog.stop)
        memory.refuse_what_no_task_could_fit(config)
        checkpoints.check_writable(self._directory.path)

        starting = self._collector.submit(
            Collector.start, config, self._route, self._collector_threads, self._shared_memory
        )
        if on_cuda and config.algo.algo_params.use_compile is not False:
            # The learner would otherwise be idle while the task is built.
            compiler.preload()
        starting.result()
        spec = self._collector.submit(Collector.spec).result()
        inputs, self._copies = self._collector.submit(Collector.inputs).result()
        config = replace(config, inputs=inputs)
        for warning in self._collector.submit(Collector.try_a_restore).result():
            log.warning("%s", warning)
        if self._admit:
            # The pack measures what is free on the GPU, so the simulator must hold all that it will need.
            self._collector.submit(Collector.rehearse).result()

        self._learner = Learner(config, spec, self._device, self._shared_memory, self._directory, self._admit)
        outcome.on_exit(self._learner.pipeline.close)
        # The learner has chosen the pipeline that fits.
        self._config = self._learner.config
        self._saver = Saver(config, self._directory, self._reporter, self._learner.pipeline.ring, overlaps=on_cuda)
        outcome.checkpoint_bytes = self._saver.bytes_needed

    def _restore(self) -> "Header | None":
        """Goes on from the run's own newest checkpoint, or else from `training.init_from`."""
        from mpstrain.run import checkpoints

        config, header = self._config, None
        if own := checkpoints.resume_point(self._directory.path):
            header = self._resume(own, is_own=True)
            self._saver.note(header)
        elif config.training.init_from:
            weights_only = config.training.init_weights_only
            source = checkpoints.starting_point(Path(config.training.init_from), weights_only=weights_only)
            if weights_only:
                log.info("starting from the weights of %s", source)
                self._learner.take_weights(source)
            else:
                header = self._resume(source, is_own=False)
        log.info(
            "%s on %s (%s), learner on %s", config.algorithm, config.task, config.simulator, self._route.learner_device
        )
        return header

    def _resume(self, checkpoint: Path, *, is_own: bool) -> "Header":
        from mpstrain.training.collector import Collector

        log.info("resuming from %s", checkpoint)
        header, collector_state = self._learner.restore(checkpoint)
        if not is_own and header.iteration == self._learner.last_iteration:
            limit = "training.max_minutes" if self._learner.clock.share >= 1 else "algo.max_iterations"
            raise InputError(Reason.CONFIG_MISMATCH, f"{checkpoint} is at {limit} already. Raise that.")
        if is_own:
            self._collector.submit(Collector.check_robot, header.spec).result()
        same_task = is_own or header.run.same_task(self._config)
        if not self._collector.submit(Collector.restore, collector_state, same_task).result():
            self._learner.pipeline.ring.cut_episodes()
        return header

    def _compile(self) -> None:
        """Both processes compile and capture their work, at the same time."""
        from mpstrain.training.collector import Collector

        learner, outcome = self._learner, self._outcome
        if learner.iteration == learner.last_iteration:
            outcome.execution = learner.updater.execution()
            return
        preparing = self._collector.submit(Collector.prepare)
        learner.pipeline.pin()
        learner.updater.prepare(learner.pipeline.gathers)
        steps = preparing.result()
        outcome.execution = learner.updater.execution().model_copy(update={"collector": steps})
        for part, how in (("updates", outcome.execution), ("task", steps.task)):
            if how.fallback:
                # Most users' tasks make no claim to be capturable, and for them nothing has gone wrong.
                level = logging.INFO if how.fallback == NOT_CAPTURABLE else logging.WARNING
                log.log(level, "the %s will run %s, which is slower. %s", part, how.remarks(), how.fallback)

    def _record(self) -> None:
        """Writes down all that decides the run. Nothing before this step has changed any earlier work."""
        from mpstrain.run import checkpoints, snapshot

        config, directory = self._config, self._directory
        directory.take_over()
        checkpoints.set_aside_after(directory.path, self._learner.iteration)
        snapshot.keep_best_as_candidate(directory.path)
        trust.add(config.task, config.started_in, config.inputs)
        directory.record(config, self._copies)

    def _loop(self, header: "Header | None") -> None:
        """Trains until the last iteration, a signal or the loss of MPS. `header` is that of a restored checkpoint."""
        from mpstrain.training import loop
        from mpstrain.training.learner import Peak
        from mpstrain.training.monitor import Monitor, Tracker

        learner, saver, outcome, stop = self._learner, self._saver, self._outcome, self._stop
        outcome.on_exit(self._close_collector)
        outcome.on_exit(lambda: saver.abandon() if outcome.signal else saver.wait())
        first, earlier_steps, began = learner.iteration, learner.env_steps, time.monotonic()

        def should_stop() -> bool:
            # A task may set itself up in its first steps.
            is_under_way = learner.iteration > first + 1
            self._worker.timeout = self._config.training.stall_timeout_s if is_under_way else START_UP_S
            self._watchdog.allow(self._worker.timeout)
            # From the first iteration on there is work to lose, so a signal waits for a checkpoint.
            stop.deferred = True
            return bool(stop.signal or self._watch.lost)

        self._reporter.update(first_iteration=first)
        with contextlib.closing(Monitor(self._config, self._directory, first, self._reporter)) as monitor:
            tracker = Tracker(
                learner, monitor, header.mean_return if header else None, Peak.stored_in(self._directory.path)
            )
            outcome.measure = lambda: Measurements(
                completed_iterations=learner.iteration,
                total_env_steps=learner.env_steps,
                final_mean_reward=tracker.mean_return,
                resumed_from_iteration=header.iteration if header else None,
                replay_refilled=learner.refilled,
                dropped_transitions=learner.guard.dropped,
                contact_overflows=tracker.contact_overflows,
                ingress=learner.ingress(closed=True),
                wall_clock=outcome.wall_clock(began, saver.stood_still_s, learner.env_steps - earlier_steps),
            )
            tracker.report()
            if first < learner.last_iteration:
                loop.run(learner, self._collector, saver, tracker, should_stop)
                tracker.report()
        if lost := self._watch.loss():
            raise lost
        stop.deferred = False
        if stop.signal:
            saver.wait()
            raise Interrupted

    def _finish(self) -> None:
        """Evaluates and exports in the collector's process, once the policy is saved."""
        from mpstrain.training.collector import Collector

        collector, saver, training = self._collector, self._saver, self._config.training
        self._watchdog.stop()
        self._worker.timeout = START_UP_S
        outcome, failures = self._outcome, list[MpstrainError]()
        if not training.no_play:
            with _noting_a_failure("evaluation", failures):
                played, best = collector.submit(Collector.evaluate, saver.newest, self._directory.path).result()
                (outcome.evaluation, outcome.task_measures, outcome.score), outcome.best_iteration = played, best
                if missing := sorted(self._learner.spec.score.keys() - played.measures.keys()):
                    log.warning("the policy has no score, because the evaluation gave no value of task/%s.", missing[0])
        if training.export_onnx and self._worker.idle:
            with _noting_a_failure("export", failures, Reason.EXPORT_FAILED):
                collector.submit(Collector.export, saver.newest, self._directory.path / layout.ONNX).result()
        saver.conclude()
        if failures:
            raise failures[0]

    def _close_collector(self) -> None:
        """The collector leaves the GPU first, with nothing in flight, while the learner is idle."""
        from mpstrain.training.collector import Collector

        answers = self._worker.idle and not self._outcome.error and not self._outcome.signal
        closing = self._collector.submit(Collector.close)
        try:
            if answers:
                with _named_errors():
                    closing.result(_LEAVE_S)
        finally:
            left = self._worker.close(_LEAVE_S, self._watch.evict)
        if not left:
            raise TimeoutError(f"the collector did not leave in {_LEAVE_S:g} s, and was killed")

    def _abandon(self, error: MpstrainError) -> None:
        """Ends the process from the watchdog's thread. The collector exits when it sees that."""
        faulthandler.dump_traceback()
        self._last_word.acquire()
        self._outcome.error = self._watch.loss() or error
        code = self._outcome.publish()
        # This comes last, because it wakes the main thread with a CUDA error.
        self._watch.evict(self._worker.pid, os.getpid())
        os._exit(code)

    @contextlib.contextmanager
    def _blaming_a_lost_server(self) -> Iterator[None]:
        """A lost MPS server shows first as a CUDA error, a dead collector or a stall."""
        try:
            yield
        except MpstrainError as error:
            raise self._watch.loss() or error from None


def dry_run(request: Request, resumed: Config | None, pack: Membership | None = None) -> Config:
    """Returns the config that a run would have. It writes nothing and proves nothing, and refuses as the run would."""
    from mpstrain.cuda import device
    from mpstrain.run import inputs
    from mpstrain.tasks.loader import LoadedTask

    check_here(request)
    if directory := directories.named_directory(request):
        directories.refuse_to_start_over(directory)
    stored = resumed or directories.previous_config(directory)
    learner_device = routing.choose_learner_device(request.training, device.available)
    files = inputs.for_training(request.task, directory, stored, pack)
    return _resolved(request, stored, LoadedTask(request.task, files).facts, files.started_in, learner_device)[0]


def share_threads(training: Training) -> tuple[int, int]:
    """Returns the learner's and the collector's thread counts. Each needs one thread, even under a limit of one."""
    total = training.threads or resources.cpu_count()
    learner = min(max(1, total // 2), _MAX_LEARNER_THREADS)
    return learner, max(1, total - learner)


def _resolved(
    request: Request, stored: Config | None, task: TaskFacts, started_in: WorkingDirectory, device: str
) -> tuple[Config, routing.Route]:
    from mpstrain.run import snapshot

    route = routing.route(replace(request, task=task.like or request.task), device)
    source = None if stored else snapshot.config_at(request.training.init_from)
    config = resolve(
        request, stored, task, simulator=route.simulator, device=device, init_from=source, started_in=started_in
    )
    return config, route


@contextlib.contextmanager
def _named_errors() -> Iterator[None]:
    try:
        yield
    except MpstrainError:
        raise
    except WorkerDied as error:
        killed = error.exit_code == -signal.SIGKILL
        hint = " That is often the kernel's answer to a lack of memory." if killed else ""
        raise MpstrainError(Reason.COLLECTOR_DIED, f"the collector {error}.{hint}") from None
    except WorkerFailed as error:
        raise MpstrainError(Reason.COLLECTOR_FAILED, f"the collector raised an error.\n{error}".strip()) from None
    except WorkerStuck as error:
        advice = "If the task is that slow, raise training.stall_timeout_s."
        raise MpstrainError(Reason.STALL_DEADLINE, f"the collector is alive but stuck: {error}. {advice}") from None
    except OSError as error:
        raise MpstrainError(Reason.STORAGE_FAILED, f"{error}. Check the room and rights there.") from None
    except Exception:
        raise MpstrainError(Reason.LEARNER_FAILED, f"the learner raised.\n{traceback.format_exc()}") from None


@contextlib.contextmanager
def _noting_a_failure(step: str, failures: list[MpstrainError], reason: Reason | None = None) -> Iterator[None]:
    try:
        with _named_errors():
            yield
    except MpstrainError as error:
        message = f"the policy is saved, but its {step} failed. --resume tries that again. {error.message}"
        failures.append(MpstrainError(reason or error.reason, message))
