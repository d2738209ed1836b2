"""Does the collector's vector step: the actor acts, the environments advance, and transitions become rows of replay.

All of it keeps its state in place and never waits for the device, so on CUDA it is compiled and replayed as graphs.
"""

import random
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from mpstrain.algorithms.agent import make_noise, make_policy
from mpstrain.algorithms.optimizer import Metrics
from mpstrain.api.report import MEASURE_PREFIX, NOT_CAPTURABLE, CollectorExecution, HowItRan
from mpstrain.config.config import Config, derive_seed
from mpstrain.cuda.compiler import compile_whole
from mpstrain.cuda.fast_path import accelerate
from mpstrain.cuda.graphs import changed_on_the_host
from mpstrain.env import Environment, Observation
from mpstrain.replay.layout import DROPPED, RowLayout
from mpstrain.results.evaluate import ActionScale, MetricWindow
from mpstrain.run.checkpoints import group_of, host_copy, join_groups
from mpstrain.tasks.checks import ResultChecks, check_first_observations, check_state

# An action is kept in two forms: in [-1, 1] as replay holds it, and in the task's own units.
Action = tuple[Tensor, Tensor]


def seed_generators(seed: int) -> None:
    """Seeds all that a task may draw from without a generator of its own."""
    torch.manual_seed(seed)
    _seed_python(seed)


def _seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class Stepper:
    def __init__(self, config: Config, environment: Environment, device: torch.device) -> None:
        self._config, self._environment, self._device = config, environment, device
        spec, num_envs = environment.spec, config.algo.num_envs
        self._obs_dim, self._guards = spec.obs_dim, config.training.nan_guard.enabled
        self.layout = RowLayout(spec)
        # These rows hold the latest step's transitions.
        self.rows = torch.zeros(num_envs, self.layout.width, device=device)
        self.policy = make_policy(config, spec).to(device)
        self._scale = ActionScale(spec).to(device)
        self._noise = make_noise(config, spec, device)
        # torch.compile can draw from the default generator alone.
        self._random = None if device.type == "cuda" else torch.Generator(device)
        self._acts_at_random = False
        self._acts_at_random_on_device = torch.tensor(False, device=device)
        self._every_env = torch.ones(num_envs, dtype=torch.bool, device=device)
        self._checks = ResultChecks(config.task, spec, num_envs)
        self._seen = self._reset_all()
        check_first_observations(config.task, self._seen)
        self.can_restore = type(environment).load_state_dict is not Environment.load_state_dict
        # This holds the task's measures, and all metrics of a task that is not capturable, which may differ each step.
        self.window = MetricWindow()
        self._act: Callable[[], Action] = self._choose_action
        self._whole_step: Callable[[], Metrics] | None = None

    @torch.no_grad()
    def prepare(self) -> CollectorExecution:
        """Compiles and captures as much as it can, and leaves the environments as they were."""
        asked = self._config.algo.algo_params.use_compile
        if self._device.type != "cuda" or asked is False:
            return CollectorExecution()
        obstacle = NOT_CAPTURABLE
        if self._environment.capturable:
            undo = self._keep_state()
            # The first step may set things up.
            self.step()
            if not (changed := changed_on_the_host(self._environment, self.step)):
                return self._prepare_whole_step(undo, required=bool(asked))
            undo()
            obstacle = f"Each step changes {', '.join(changed[:5])} in Python. Keep state in tensors, changed in place."
        return CollectorExecution(actor=self._prepare_actor(), task=HowItRan(fallback=obstacle))

    def rehearse(self) -> None:
        """Takes the GPU memory that steps need, and leaves the environments as they were."""
        if self._device.type == "cuda" and self._environment.capturable:
            undo = self._keep_state()
            # A simulator's own graph is captured in the first step, and gets its memory in the second.
            self.step()
            self.step()
            undo()
            torch.cuda.synchronize()

    def seed(self, chunk: int) -> None:
        """Seeds the generators for a chunk. A replayed graph reads its generator afresh, so this reaches it too."""
        seed = self._config.algo.seed
        if self._random:
            self._random.manual_seed(derive_seed(seed, "actions", chunk))
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(derive_seed(seed, "steps", chunk))
        if self._device.type != "cuda" or not self._environment.capturable:
            torch.default_generator.manual_seed(derive_seed(seed, "steps", chunk))
        if not self._environment.capturable:
            _seed_python(derive_seed(seed, "steps", chunk))

    def act_at_random(self, wanted: bool) -> None:
        if wanted != self._acts_at_random:
            self._acts_at_random = wanted
            self._acts_at_random_on_device.fill_(wanted)

    def step(self, *, with_metrics: bool = True) -> Metrics:
        """Does one vector step, and writes its transitions into `rows`."""
        return self._whole_step() if self._whole_step else self._advance(self._act(), with_metrics)

    def state(self) -> dict[str, Mapping[str, Tensor]]:
        groups: dict[str, Mapping[str, Tensor]] = {"noise": self._noise.state_dict()}
        if self.can_restore and (env_state := self._environment.state_dict()) is not None:
            check_state(self._config.task, env_state)
            groups |= {"environment": env_state, "seen": {"now": self._seen}}
        return groups

    def restore(self, state: Mapping[str, Tensor], *, with_episodes: bool) -> bool:
        """Restores what `state` gave, after `tensors.join`. Returns whether the episodes go on where they were."""
        self._noise.load_state_dict(group_of(state, "noise"))
        if with_episodes and self.can_restore and "seen/now" in state:
            self._environment.load_state_dict(group_of(state, "environment"))
            self._seen.copy_(state["seen/now"])
            return True
        return False

    def _prepare_whole_step(self, undo: Callable[[], None], *, required: bool) -> CollectorExecution:
        def whole_step() -> Metrics:
            return self._advance(self._choose_action(), with_metrics=True)

        def build(compiled: bool) -> list[Callable[[], Metrics]]:
            return [compile_whole(whole_step) if compiled else whole_step]

        (self._whole_step,), how = accelerate(build, undo, compiled=True, graphed=True, required=required)
        return CollectorExecution(actor=how, task=how)

    def _prepare_actor(self) -> HowItRan:
        """Captures the actor without compiling it, which would not repay its time beside an eager task."""
        noise = host_copy(self._noise.state_dict())

        def undo() -> None:
            self._noise.load_state_dict(noise)

        (self._act,), how = accelerate(
            lambda _: [self._choose_action], undo, compiled=False, graphed=True, required=False
        )
        return how

    def _keep_state(self) -> Callable[[], None]:
        """Returns a function that goes back to this moment, or else to the start of an episode."""
        state = join_groups(self.state())

        def undo() -> None:
            self.window.clear()
            fresh = self._reset_all()
            if not self.restore(state, with_episodes=True):
                self._seen.copy_(fresh)

        return undo

    def _reset_all(self) -> Tensor:
        return self._reset(self._every_env)

    def _reset(self, mask: Tensor) -> Tensor:
        return self._join(self._checks.observation(self._environment.reset(mask)))

    def _choose_action(self) -> Action:
        noise = self._noise(self._random)
        # Both kinds of action are computed, so that one graph serves the whole run.
        uniform = torch.erf(noise * 0.5**0.5)
        explored = self.policy.explore(self._seen[:, : self._obs_dim], noise)
        action = torch.where(self._acts_at_random_on_device, uniform, explored)
        return action, self._scale(action)

    def _advance(self, action: Action, with_metrics: bool) -> Metrics:
        normalized, scaled = action
        step, rows, metrics = self._checks.step(self._environment.step(scaled)), self.rows, {}
        sampled = {
            name for name in step.metrics if self._environment.capturable and not name.startswith(MEASURE_PREFIX)
        }
        self.window.add({name: value for name, value in step.metrics.items() if name not in sampled})
        if with_metrics:
            metrics = {name: self._mean(value) for name, value in step.metrics.items() if name in sampled}
        after = self._join(step.observation)
        terminated = step.terminated.to(self._device)
        ended = terminated | step.truncated.to(self._device)
        scalars = torch.stack((step.reward.to(after), ~terminated, ended), dim=1)
        torch.cat((self._seen, normalized, scalars, after), dim=1, out=rows)
        if self._guards:
            broken = ~rows.abs().amax(dim=1).isfinite()
            rows[:, self.layout.status].masked_fill_(broken, DROPPED)
            ended = ended | broken
        if self._device.type != "cpu" or ended.any():
            after = torch.where(ended[:, None], self._reset(ended), after)
        self._seen.copy_(after)
        return metrics

    def _mean(self, value: Tensor) -> Tensor:
        return torch.as_tensor(value).float().nanmean().to(self._device)

    def _join(self, observation: Observation) -> Tensor:
        return self.layout.join(observation).to(self._device, torch.float32)
