"""The collector's process: it steps the worlds with its own copy of the actor, one chunk for each request."""

import time
from pathlib import Path

import safetensors.torch
import torch

from mpstrain.contract.config.settings import TrainConfig
from mpstrain.contract.report.evidence import CollectorExecution
from mpstrain.contract.report.records import Evaluation
from mpstrain.devices.routing import Route
from mpstrain.env import Context, EnvSpec
from mpstrain.execution import compiler
from mpstrain.host.seeds import derive
from mpstrain.results import snapshot
from mpstrain.results.evaluate import controller, evaluate
from mpstrain.runtime import tensors
from mpstrain.runtime.channel import Channel
from mpstrain.runtime.episode_log import EpisodeLog
from mpstrain.runtime.stepper import Stepper
from mpstrain.runtime.torch_devices import use_device
from mpstrain.tasks.loader import build_environment

_LEAST_EVALUATED = 10


class Collector:
    def __init__(self, config: TrainConfig, route: Route, threads: int, descriptor: int) -> None:
        self._num_envs = config.algo.num_envs
        self._device = use_device(route.collector_device, threads=1)
        compiler.limit_workers(threads)
        torch.manual_seed(derive(config.algo.seed, "task"))
        context = Context(
            num_envs=self._num_envs,
            seed=config.algo.seed,
            device=self._device,
            simulator=route.simulator,
            threads=threads,
            simulator_options=route.options,
        )
        self._environment = build_environment(config.task, config.env, context)
        self._stepper = Stepper(config, self._environment, self._device)
        shape = config.training.env_steps_per_sync, self._num_envs, self._stepper.layout.width
        self._channel = Channel(descriptor, shape, self._stepper.policy)
        self._episodes = EpisodeLog(self._stepper.layout, self._num_envs)

    def spec(self) -> EnvSpec:
        return self._environment.spec

    def prepare(self) -> CollectorExecution:
        return self._stepper.prepare()

    @torch.no_grad()
    def collect(self, chunk: int, random_until: int, with_metrics: bool) -> dict[str, float]:
        """Actions are uniform before vector step `random_until`. Returns figures to log."""
        started, stepper = time.perf_counter(), self._stepper
        stepper.seed(chunk)
        with self._channel.ingress.writing() as slot:
            self._channel.load_weights(chunk - 2)
            for index, rows in enumerate(slot, (chunk - 1) * len(slot)):
                stepper.act_at_random(index < random_until)
                is_last = index + 1 == chunk * len(slot)
                metrics = stepper.step(with_metrics=with_metrics and is_last)
                # On a GPU, the last copy is the chunk's one wait.
                torch.from_numpy(rows).copy_(stepper.rows, non_blocking=not is_last)
            self._episodes.add(slot)
        figures = {}
        if with_metrics:
            means = torch.stack(list(metrics.values())).tolist() if metrics else []
            figures = dict(zip(metrics, means, strict=True)) | self._episodes.means()
        return figures | {"collector_s": time.perf_counter() - started}

    def save(self) -> bytes:
        return safetensors.torch.save(tensors.join(self._stepper.state() | {"episodes": self._episodes.state_dict()}))

    def restore(self, saved: bytes, same_task: bool) -> bool:
        """Returns whether the episodes go on where they were."""
        state = safetensors.torch.load(saved)
        go_on = self._stepper.restore(state, with_worlds=same_task)
        self._episodes.load_state_dict(tensors.group(state, "episodes"), episodes_go_on=go_on)
        return go_on

    def evaluate(self, checkpoint: Path) -> Evaluation:
        act = controller(snapshot.find(checkpoint).policy(), self.spec()).to(self._device)
        every_world = torch.ones(self._num_envs, dtype=torch.bool, device=self._device)
        return evaluate(self._environment, act, every_world, max(_LEAST_EVALUATED, self._num_envs))

    def export(self, checkpoint: Path, path: Path) -> None:
        from mpstrain.results.export import export

        export(snapshot.find(checkpoint), path)

    def close(self) -> None:
        if self._device.type == "cuda":
            # Under MPS, leaving with kernels in flight can corrupt the other client.
            torch.cuda.synchronize()
        self._environment.close()
