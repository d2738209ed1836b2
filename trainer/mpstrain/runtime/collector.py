"""The collector's process: it steps the worlds with its own copy of the actor, one chunk for each request."""

import time
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from mpstrain.algorithms.registry import make_noise, make_policy
from mpstrain.contract.config import TrainConfig
from mpstrain.contract.report import Evaluation
from mpstrain.devices.routing import Route
from mpstrain.env import Context, EnvSpec, Observation, Step
from mpstrain.host.seeds import derive
from mpstrain.replay.layout import DROPPED, RowLayout
from mpstrain.results import snapshot
from mpstrain.results.evaluate import ActionScale, controller, evaluate
from mpstrain.runtime import tensors
from mpstrain.runtime.channel import Channel
from mpstrain.runtime.episode_log import EpisodeLog
from mpstrain.runtime.torch_devices import use_device
from mpstrain.tasks.loader import build_environment, check_result

_LEAST_EVALUATED = 10


class Collector:
    def __init__(self, config: TrainConfig, route: Route, threads: int, descriptor: int) -> None:
        self._config, self._algo = config, config.algo
        self._device = use_device(route.collector_device, threads=1)
        torch.manual_seed(derive(config.algo.seed, "task"))
        context = Context(
            num_envs=config.algo.num_envs,
            seed=config.algo.seed,
            device=self._device,
            simulator=route.simulator,
            threads=threads,
            simulator_options=route.options,
        )
        self._environment = build_environment(config.task, config.env, context)
        spec = self._environment.spec
        self._layout = RowLayout(spec)
        self._policy = make_policy(config, spec).to(self._device)
        self._scale = ActionScale(spec).to(self._device)
        self._noise = make_noise(config, spec, self._device)
        self._random = torch.Generator(self._device)
        shape = config.training.env_steps_per_sync, config.algo.num_envs, self._layout.width
        self._channel = Channel(descriptor, shape, self._policy)
        self._chunk = torch.empty(shape, device=self._device)
        self._pinned = torch.empty(shape, pin_memory=True) if self._device.type == "cuda" else None
        self._episodes = EpisodeLog(self._layout, config.algo.num_envs)
        self._every_world = torch.ones(config.algo.num_envs, dtype=torch.bool, device=self._device)
        first = self._environment.reset(self._every_world)
        check_result(config.task, spec, config.algo.num_envs, first)
        self._seen = self._place(first)
        self._step_is_checked = False

    def spec(self) -> EnvSpec:
        return self._environment.spec

    @torch.no_grad()
    def collect(self, chunk: int, random_until: int, with_metrics: bool) -> dict[str, float]:
        """Actions are uniform before vector step `random_until`. Returns figures to log."""
        started = time.perf_counter()
        self._random.manual_seed(derive(self._algo.seed, "actions", chunk))
        with self._channel.ingress.writing() as slot:
            self._channel.load_weights(chunk - 2)
            for index, rows in enumerate(self._chunk, (chunk - 1) * len(self._chunk)):
                step = self._step(rows, uniform=index < random_until)
            # On a GPU, this is the chunk's one wait.
            torch.from_numpy(slot).copy_(self._chunk if self._pinned is None else self._pinned.copy_(self._chunk))
            self._episodes.add(slot)
        figures = {}
        if with_metrics:
            means = [torch.as_tensor(value).float().nanmean().to(self._device) for value in step.metrics.values()]
            figures = dict(zip(step.metrics, torch.stack(means).tolist() if means else (), strict=True))
            figures |= self._episodes.means()
        return figures | {"collector_s": time.perf_counter() - started}

    def save(self) -> bytes:
        groups = {"noise": self._noise.state_dict(), "episodes": self._episodes.state_dict()}
        if (worlds := self._environment.state_dict()) is not None:
            groups |= {"environment": worlds, "seen": {"now": self._seen}}
        return safetensors.torch.save(tensors.join(groups))

    def restore(self, saved: bytes, same_task: bool) -> bool:
        """Returns whether the episodes go on where they were."""
        state = safetensors.torch.load(saved)
        go_on = same_task and "seen/now" in state
        self._noise.load_state_dict(tensors.group(state, "noise"))
        self._episodes.load_state_dict(tensors.group(state, "episodes"), episodes_go_on=go_on)
        if go_on:
            self._environment.load_state_dict(tensors.group(state, "environment"))
            self._seen = state["seen/now"].to(self._device)
        return go_on

    def evaluate(self, checkpoint: Path) -> Evaluation:
        act = controller(snapshot.find(checkpoint).policy(), self.spec()).to(self._device)
        return evaluate(self._environment, act, self._every_world, max(_LEAST_EVALUATED, self._algo.num_envs))

    def export(self, checkpoint: Path, path: Path) -> None:
        from mpstrain.results.export import export

        export(snapshot.find(checkpoint), path)

    def close(self) -> None:
        if self._device.type == "cuda":
            # Under MPS, leaving with kernels in flight can corrupt the other client.
            torch.cuda.synchronize()
        self._environment.close()

    def _step(self, rows: Tensor, *, uniform: bool) -> Step:
        layout, seen = self._layout, self._seen
        noise = self._noise(self._random)
        if uniform:
            action = torch.erf(noise * 0.5**0.5)
        else:
            action = self._policy.explore(seen[:, : self.spec().obs_dim], noise)
        step = self._environment.step(self._scale(action))
        if not self._step_is_checked:
            check_result(self._config.task, self.spec(), self._algo.num_envs, step)
            self._step_is_checked = True
        after = self._place(step.observation)
        terminated = step.terminated.to(self._device)
        ended = terminated | step.truncated.to(self._device)
        scalars = torch.stack((step.reward.to(after), ~terminated, ended), dim=1)
        torch.cat((seen, action, scalars, after), dim=1, out=rows)
        if self._config.training.nan_guard.enabled:
            # x - x is 0 for a finite x and NaN otherwise.
            broken = (rows - rows).sum(dim=1).isnan()
            rows[:, layout.fate].masked_fill_(broken, DROPPED)
            ended = ended | broken
        if self._device.type != "cpu" or ended.any():
            after = torch.where(ended[:, None], self._place(self._environment.reset(ended)), after)
        self._seen = after
        return step

    def _place(self, observation: Observation) -> Tensor:
        return self._layout.join(observation).to(self._device, torch.float32)
