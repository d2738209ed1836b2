"""Starts the collector's process and settles both processes' devices, with proof where MPS is asked for."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from mpstrain.contract.config.settings import TrainConfig
from mpstrain.contract.report.errors import MpstrainError, ProbeRefused
from mpstrain.contract.report.evidence import ProcessSharing
from mpstrain.devices import routing
from mpstrain.host import limits
from mpstrain.host.worker import Worker, preload
from mpstrain.mps import ambient, probe
from mpstrain.mps.watch import Watch

log = logging.getLogger(__name__)

# Importing torch from a cold network disk, or compiling a simulator's kernels, takes minutes.
START_UP_S = 1800.0
# More threads than this slow a small network's update down.
_MAX_LEARNER_THREADS = 8


@dataclass(frozen=True)
class Processes:
    collector: Worker
    route: routing.Route
    evidence: ProcessSharing
    watch: Watch


def start_processes(config: TrainConfig, spawn: Callable[[], Worker]) -> Processes:
    # numpy would start a thread for each of the node's cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    proof = None
    if config.training.cuda_process_sharing == "mps":
        proof = probe.prove(config.training, config.simulator_for(cuda=True), spawn)
        proof.watch.evict_if_orphaned(proof.collector)
    collector = proof.collector if proof else spawn()
    collector.submit(preload, "mpstrain.runtime.collector.server")
    from mpstrain.execution import compiler
    from mpstrain.runtime import torch_devices

    threads = share_threads(config)[0]
    compiler.limit_workers(threads)
    route = routing.route(config, routing.choose_learner_device(config, torch_devices.available))
    for warning in route.warnings:
        log.warning("%s", warning)
    collector.result(START_UP_S)
    try:
        torch_devices.use_device(route.learner_device, threads=threads)
    except MpstrainError as error:
        if proof:
            raise proof.watch.loss() or ProbeRefused(error.reason, error.message, proof.evidence) from None
        raise
    collector.call(routing.bind, route, timeout=START_UP_S)
    if proof:
        return Processes(collector, route, proof.evidence, proof.watch)
    evidence = ambient.observe(route.learner_device, route.collector_device, collector)
    if evidence.effective:
        log.warning("this run did not ask for MPS, but is under the daemon at %s.", evidence.control_pipe)
    return Processes(collector, route, evidence, Watch())


def rerouted(processes: Processes, config: TrainConfig) -> Processes:
    """Gives the collector another simulator. A user's robot task can say which it needs only once it is imported."""
    route, collector = routing.route(config, processes.route.learner_device), processes.collector
    if route == processes.route:
        return processes
    collector.call(routing.bind, route, timeout=START_UP_S)
    if route.collector_device == processes.route.collector_device:
        return replace(processes, route=route)
    return replace(
        processes, route=route, evidence=ambient.observe(route.learner_device, route.collector_device, collector)
    )


def share_threads(config: TrainConfig) -> tuple[int, int]:
    """Returns the learner's and the collector's thread counts. Each needs one thread, even under a limit of one."""
    total = config.training.threads or limits.cpu_count()
    learner = min(max(1, total // 2), _MAX_LEARNER_THREADS)
    return learner, max(1, total - learner)
