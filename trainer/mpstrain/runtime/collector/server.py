"""The collector's process steps the environments with its own copy of the actor, one chunk for each request."""

import contextlib
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from mpstrain.contract.config.registry import find_simulator
from mpstrain.contract.config.settings import TaskFacts, TrainConfig
from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.report.evidence import CollectorExecution
from mpstrain.devices.routing import Route
from mpstrain.env import Context, Environment, EnvSpec
from mpstrain.execution import compiler
from mpstrain.execution.episodes import Episodic
from mpstrain.host.origin import Origin
from mpstrain.host.seeds import derive
from mpstrain.host.warning_log import WarningLog
from mpstrain.results import snapshot
from mpstrain.results.evaluate import LoadedPolicy, Played, evaluate
from mpstrain.runtime import tensors
from mpstrain.runtime.channel import Channel
from mpstrain.runtime.collector.episode_log import EpisodeLog
from mpstrain.runtime.collector.stepper import Stepper
from mpstrain.runtime.torch_devices import use_device
from mpstrain.tasks import loader
from mpstrain.tasks.checks import refusal

_LEAST_EVALUATED, _MOST_EVALUATED_ON_HOST = 10, 64


class Collected(NamedTuple):
    """This is the answer to a request for a chunk. The chunk itself lies in shared memory."""

    seconds: float
    # It is empty unless metrics were asked for.
    metrics: dict[str, float]


def prepare_task(config: TrainConfig, route: Route, origin: Origin) -> TaskFacts:
    """Sets this process up for collecting, imports the task, and returns what it says of itself."""
    use_device(route.collector_device, threads=1)
    torch.manual_seed(derive(config.algo.seed, "task"))
    return loader.prepare(config.task, origin)


def start(config: TrainConfig, route: Route, threads: int, descriptor: int) -> "Collector":
    """Builds the task. `prepare_task` must come first."""
    device = torch.device(route.collector_device)
    compiler.limit_workers(threads)
    context = Context(
        num_envs=config.algo.num_envs,
        seed=config.algo.seed,
        device=device,
        simulator=route.simulator,
        threads=threads,
        simulator_options=route.options,
    )
    warnings = WarningLog()
    with warnings.listening():
        environment = loader.build_environment(config.task, config.env, context)
    return Collector(config, environment, context, descriptor, warnings.seen)


class Collector:
    def __init__(
        self, config: TrainConfig, environment: Environment, context: Context, descriptor: int, warnings: list[str]
    ) -> None:
        self._environment, self._device, self._num_envs = environment, context.device, config.algo.num_envs
        self._task, self._keys, self._context, self._warnings = config.task, config.env, context, warnings
        self._stepper = Stepper(config, self._environment, self._device)
        shape = config.training.env_steps_per_sync, self._num_envs, self._stepper.layout.width
        self._channel = Channel(descriptor, shape, self._stepper.policy)
        self._episodes = EpisodeLog(self._stepper.layout, self._num_envs)

    def spec(self) -> EnvSpec:
        return self._environment.spec

    def try_a_restore(self) -> list[str]:
        """Saves and restores the task's state now, so that a mistake there costs no training.

        Returns the warnings of this and of building the task.
        """
        try:
            self.restore(self.save(), same_task=True)
        except MpstrainError:
            raise
        except Exception:
            complaint = (
                f"cannot restore its own state. Mend `state_dict` or `load_state_dict`.\n{traceback.format_exc()}"
            )
            raise refusal(self._task, complaint.strip()) from None
        if not self._stepper.can_restore and self._environment.state_dict() is not None:
            return [
                *self._warnings,
                "the task has `state_dict` but no `load_state_dict`, so a resumed run restarts its episodes.",
            ]
        return self._warnings

    def rehearse(self) -> None:
        self._stepper.rehearse()

    def prepare(self) -> CollectorExecution:
        return self._stepper.prepare()

    @torch.no_grad()
    def collect(self, chunk: int, random_until: int, with_metrics: bool) -> Collected:
        """Writes one chunk into shared memory. Actions are uniformly random before vector step `random_until`."""
        started, stepper = time.perf_counter(), self._stepper
        stepper.seed(chunk)
        with self._channel.ingress.writing() as slot:
            self._channel.load_weights(chunk - 2)
            for index, rows in enumerate(slot, (chunk - 1) * len(slot)):
                stepper.act_at_random(index < random_until)
                is_last = index + 1 == chunk * len(slot)
                means = stepper.step(with_metrics=with_metrics and is_last)
                # On a GPU, only the chunk's last copy waits for the device.
                torch.from_numpy(rows).copy_(stepper.rows, non_blocking=not is_last)
            self._episodes.add(slot)
        metrics = {}
        if with_metrics:
            values = torch.stack(list(means.values())).tolist() if means else []
            metrics = dict(zip(means, values, strict=True)) | stepper.window.take_means() | self._episodes.means()
        return Collected(time.perf_counter() - started, metrics)

    def save(self) -> bytes:
        return safetensors.torch.save(tensors.join(self._stepper.state() | {"episodes": self._episodes.state_dict()}))

    def restore(self, saved: bytes, same_task: bool) -> bool:
        """Restores what `save` gave, and returns whether the episodes go on where they were."""
        state = safetensors.torch.load(saved)
        go_on = self._stepper.restore(state, with_episodes=same_task)
        self._episodes.load_state_dict(tensors.group(state, "episodes"), episodes_go_on=go_on)
        return go_on

    def evaluate(self, checkpoint: Path) -> Played:
        act = LoadedPolicy(snapshot.find(checkpoint).policy(), self.spec()).to(self._device)
        with contextlib.ExitStack() as stack:
            environment, worlds = self._environment, self._num_envs
            # On the host each world costs its own time, and all of a large run's would take a fifth of its training.
            # Only a robot's task is sure to be the same when it is built again.
            on_host = find_simulator(self._context.simulator).on_host
            if on_host and isinstance(environment, Episodic) and worlds > _MOST_EVALUATED_ON_HOST:
                worlds = _MOST_EVALUATED_ON_HOST
                environment = loader.build_environment(self._task, self._keys, replace(self._context, num_envs=worlds))
                stack.callback(environment.close)
            every_env = torch.ones(worlds, dtype=torch.bool, device=self._device)
            return evaluate(environment, act, every_env, max(_LEAST_EVALUATED, worlds))

    def export(self, checkpoint: Path, path: Path) -> None:
        from mpstrain.results.export import export

        export(snapshot.find(checkpoint), path)

    def close(self) -> None:
        if self._device.type == "cuda":
            # Under MPS, leaving with kernels in flight can corrupt the other client.
            torch.cuda.synchronize()
        self._environment.close()
