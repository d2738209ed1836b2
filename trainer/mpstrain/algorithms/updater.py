"""Runs an agent's updates on a gathered batch, as fast as the device allows."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpstrain.algorithms.adam import Losses
from mpstrain.algorithms.base import Agent
from mpstrain.algorithms.graphs import Graphed
from mpstrain.algorithms.products import choose_products, has_bfloat16
from mpstrain.contract.evidence import Execution
from mpstrain.contract.keys import invalid
from mpstrain.env import EnvSpec
from mpstrain.host.seeds import derive
from mpstrain.replay.layout import RowLayout

log = logging.getLogger(__name__)


class Updater:
    def __init__(self, agent: Agent[Any], spec: EnvSpec, device: torch.device) -> None:
        self.agent = agent
        self.count = 0
        self._algo, self._device = agent.algo, device
        self._layout = RowLayout(spec)
        self._mirror = self._mirror_for(spec) if self._algo.use_symmetry else None
        rows = self._algo.batch_size * (2 if self._mirror else 1)
        self._noise = torch.zeros(self._algo.updates_per_step, 2, rows, spec.action_dim, device=device)
        self._random = torch.Generator("cpu" if device.type == "meta" else device)
        self._figures: Losses = {}
        self._fallback: str | None = None

        params, on_cuda = self._algo.algo_params, device.type == "cuda"
        self._bfloat16 = has_bfloat16(device) if params.precision == "auto" else params.precision == "bfloat16"
        choose_products(device, rows * sum(parameter.numel() for parameter in agent.critics.parameters()))
        self._prepare(fast=on_cuda if params.use_compile is None else params.use_compile)

    def train(self, rows: Tensor, iteration: int) -> None:
        """Queues `updates_per_step` updates, each on its own slice of `rows`."""
        self._random.manual_seed(derive(self._algo.seed, "updates", iteration))
        self._noise.normal_(generator=self._random)
        self.agent.schedule(iteration / self._algo.max_iterations)
        for part, noise in zip(rows.split(self._algo.batch_size), self._noise, strict=True):
            self._figures |= self._attempt(part, noise, self.count % self._algo.algo_params.actor_every == 0)
            self.count += 1

    def figures(self) -> dict[str, float]:
        """Of the latest update. This waits for the device."""
        if not self._figures:
            return {}
        figures = self._figures | {"alpha": self.agent.log_alpha.exp()}
        return dict(zip(figures, torch.stack(list(figures.values())).tolist(), strict=True))

    def execution(self) -> Execution:
        return Execution(
            compiled=self.compiles and self.count > 0,
            cuda_graph=any(isinstance(run, Graphed) and run.captured for run in self._runs.values()),
            precision="bfloat16" if self._bfloat16 else "float32",
            fallback=self._fallback,
        )

    def _attempt(self, rows: Tensor, noise: Tensor, with_actor: bool) -> Losses:
        run = self._runs[with_actor]
        on_trial = isinstance(run, Graphed) and not run.captured and self._algo.algo_params.use_compile is None
        try:
            return run(rows, noise)
        except Exception as error:
            if not on_trial:
                raise
            self._fallback = f"{type(error).__name__}: {error}"[:300]
        log.warning("the compiled update failed, so updates run eagerly, and slower. %s", self._fallback)
        self._prepare(fast=False)
        return self._runs[with_actor](rows, noise)

    def _prepare(self, *, fast: bool) -> None:
        self.compiles = fast
        for name in self.agent.STAGES:
            stage = getattr(type(self.agent), name).__get__(self.agent)
            if fast:
                stage = torch.compile(stage, fullgraph=True, dynamic=False)
            if self._bfloat16:
                # A cached cast would be left out of a CUDA graph.
                stage = torch.autocast(self._device.type, torch.bfloat16, cache_enabled=False)(stage)
            setattr(self.agent, name, stage)
        self._runs: dict[bool, Callable[[Tensor, Tensor], Losses]] = {}
        for with_actor in (False, True):
            run = partial(self._update, with_actor=with_actor)
            self._runs[with_actor] = Graphed(run) if fast and self._device.type == "cuda" else run

    def _update(self, rows: Tensor, noise: Tensor, with_actor: bool) -> Losses:
        if self._mirror:
            index, sign = self._mirror
            rows = torch.cat((rows, rows.gather(1, index.expand_as(rows)) * sign))
        return self.agent.update(self._layout.unpack(rows, self._algo.gamma), noise, with_actor)

    def _mirror_for(self, spec: EnvSpec) -> tuple[Tensor, Tensor]:
        if spec.symmetry is None:
            raise invalid("algo.use_symmetry needs a task with a left-right mirror, and this has none. Remove it.")
        mirror = self._layout.mirror(spec.symmetry)
        index = torch.tensor(mirror.index, device=self._device)
        return index, torch.tensor(mirror.sign, dtype=torch.float32, device=self._device)
