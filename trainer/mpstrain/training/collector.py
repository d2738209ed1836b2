"""The collector's process steps the environments with its own copy of the actor, one chunk for each request."""

import contextlib
import time
import traceback
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from mpstrain.api.errors import MpstrainError, check_contacts
from mpstrain.api.report import CONTACT_OVERFLOWS, CollectorExecution
from mpstrain.config.config import Config, Inputs, derive_seed
from mpstrain.config.registry import find_simulator
from mpstrain.config.resolve import TaskFacts
from mpstrain.cuda import compiler
from mpstrain.cuda.device import use_device
from mpstrain.cuda.routing import Route
from mpstrain.env import Context, EnvSpec
from mpstrain.episodic import Episodic
from mpstrain.host.console import WarningLog
from mpstrain.replay.channel import Channel
from mpstrain.replay.ingress import Rows
from mpstrain.replay.layout import ENDED, GOES_ON, RowLayout
from mpstrain.results import best
from mpstrain.results.evaluate import LoadedPolicy, Played, evaluate
from mpstrain.run import snapshot
from mpstrain.run.checkpoints import group_of, host_copy, join_groups
from mpstrain.tasks.checks import check_same_robot, refusal
from mpstrain.tasks.inputs import StoredInputs
from mpstrain.tasks.loader import LoadedTask
from mpstrain.training.stepper import Stepper, seed_generators

_LEAST_EVALUATED, _MOST_EVALUATED_ON_HOST = 10, 64


class Collected(NamedTuple):
    """This is the answer to a request for a chunk. The chunk itself lies in shared memory."""

    seconds: float
    # It is empty unless metrics were asked for.
    metrics: dict[str, float]


class Collector:
    """Its process has imported the task. `start` builds it."""

    def __init__(self, task: str, seed: int, route: Route, stored: StoredInputs) -> None:
        use_device(route.collector_device, threads=1)
        seed_generators(derive_seed(seed, "task"))
        self._warnings = WarningLog()
        with self._warnings.listening():
            self._task = LoadedTask(task, stored)

    def facts(self) -> TaskFacts:
        return self._task.facts

    def start(self, config: Config, route: Route, threads: int, descriptor: int) -> None:
        self._config, self._device, self._num_envs = config, torch.device(route.collector_device), config.algo.num_envs
        compiler.limit_workers(threads)
        self._context = Context(
            num_envs=self._num_envs,
            seed=config.algo.seed,
            device=self._device,
            simulator=route.simulator,
            threads=threads,
            simulator_options=route.options,
        )
        with self._warnings.listening():
            self._environment = self._task.build(config.env, self._context)
        self._stepper = Stepper(config, self._environment, self._device)
        shape = config.training.env_steps_per_sync, self._num_envs, self._stepper.layout.width
        self._channel = Channel(descriptor, shape, self._stepper.policy)
        self._episodes = EpisodeLog(self._stepper.layout, self._num_envs)

    def inputs(self) -> tuple[Inputs, dict[str, bytes]]:
        return self._task.inputs(self._config.env)

    def check_robot(self, trained: EnvSpec) -> None:
        check_same_robot(trained, self._environment)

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
            raise refusal(self._config.task, complaint.strip()) from None
        if not self._stepper.can_restore and self._environment.state_dict() is not None:
            return [
                *self._warnings.seen,
                "the task has `state_dict` but no `load_state_dict`, so a resumed run restarts its episodes.",
            ]
        return self._warnings.seen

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
            check_contacts(metrics.get(CONTACT_OVERFLOWS))
        return Collected(time.perf_counter() - started, metrics)

    def save(self) -> bytes:
        return safetensors.torch.save(join_groups(self._stepper.state() | {"episodes": self._episodes.state_dict()}))

    def restore(self, saved: bytes, same_task: bool) -> bool:
        """Restores what `save` gave, and returns whether the episodes go on where they were."""
        state = safetensors.torch.load(saved)
        go_on = self._stepper.restore(state, with_episodes=same_task)
        self._episodes.load_state_dict(group_of(state, "episodes"), episodes_go_on=go_on)
        return go_on

    def evaluate(self, checkpoint: Path, directory: Path) -> tuple[Played, int]:
        """Evaluates the last policy and saves the best one. Returns that evaluation, and the best one's iteration."""
        with contextlib.ExitStack() as stack:
            environment, worlds = self._environment, self._num_envs
            # On the host each world costs its own time, and all of a large run's would take a fifth of its training.
            # Only a robot's task is sure to be the same when it is built again.
            on_host = find_simulator(self._context.simulator).on_host
            if on_host and isinstance(environment, Episodic) and worlds > _MOST_EVALUATED_ON_HOST:
                worlds = _MOST_EVALUATED_ON_HOST
                environment = self._task.build(self._config.env, replace(self._context, num_envs=worlds))
                stack.callback(environment.close)
            every_env = torch.ones(worlds, dtype=torch.bool, device=self._device)
            starts: dict[int, dict[str, Tensor]] = {}

            def play(policy: snapshot.Snapshot, number: int) -> Played:
                # As far as the task allows, every policy meets the same episodes.
                if self._stepper.can_restore and (state := environment.state_dict()) is not None:
                    start = starts.setdefault(number, host_copy(state))
                    environment.reset(every_env)
                    environment.load_state_dict(host_copy(start))
                seed_generators(derive_seed(self._context.seed, "evaluation", number))
                act = LoadedPolicy(policy.policy(), self.spec()).to(self._device)
                return evaluate(environment, act, every_env, max(_LEAST_EVALUATED, worlds))

            played, chosen = best.choose(snapshot.find(checkpoint), snapshot.candidates(directory), play)
        snapshot.save_as_evaluated_best(directory, chosen)
        return played, chosen.header.iteration

    def export(self, checkpoint: Path, path: Path) -> None:
        from mpstrain.results.export import export

        export(snapshot.find(checkpoint), path)

    def close(self) -> None:
        if self._device.type == "cuda":
            # Under MPS, leaving with kernels in flight can corrupt the other client.
            torch.cuda.synchronize()
        self._environment.close()


class EpisodeLog:
    def __init__(self, layout: RowLayout, num_envs: int) -> None:
        self._layout = layout
        # A few environments take long to end 100 episodes, and their mean would trail far behind the policy.
        self._window = min(max(num_envs, 10), 100)
        # Both arrays hold a return and a length in every row.
        self._running = np.zeros((num_envs, 2))
        self._recent = np.zeros((0, 2))

    def add(self, chunk: Rows) -> None:
        for step in chunk:
            self._running[:, 0] += step[:, self._layout.reward]
            self._running[:, 1] += 1
            status = step[:, self._layout.status]
            if status.any():
                self._recent = np.concatenate((self._recent, self._running[status == ENDED]))[-self._window :]
                self._running[status != GOES_ON] = 0

    def means(self) -> dict[str, float]:
        if not len(self._recent):
            return {}
        mean_return, mean_length = self._recent.mean(axis=0).tolist()
        return {"episode/return": mean_return, "episode/length": mean_length}

    def state_dict(self) -> dict[str, Tensor]:
        return {"running": torch.tensor(self._running), "recent": torch.tensor(self._recent)}

    def load_state_dict(self, state: Mapping[str, Tensor], *, episodes_go_on: bool) -> None:
        self._recent = state["recent"].numpy()
        if episodes_go_on:
            self._running = state["running"].numpy().copy()
