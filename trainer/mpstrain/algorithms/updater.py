"""Runs an iteration's updates, as fast as the device allows. On CUDA they are one graph, with the batch's gather."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpstrain.algorithms.agent import Agent
from mpstrain.algorithms.optimizer import Metrics
from mpstrain.api.report import Execution, HowItRan
from mpstrain.config.config import derive_seed
from mpstrain.config.keys import invalid
from mpstrain.cuda.compiler import StageRunner, compiler_options
from mpstrain.cuda.device import choose_matmul_kernels, has_bfloat16
from mpstrain.cuda.fast_path import accelerate
from mpstrain.env import EnvSpec
from mpstrain.replay.layout import Batch, RowLayout
from mpstrain.replay.pipelines import Gather

# This says, for each update of an iteration, whether the actor is trained too.
ActorTurns = tuple[bool, ...]


def least_update_bytes(agent: Agent[Any]) -> int:
    """Returns a lower bound on an update's memory: each layer of the critics keeps its input, in 16 bits or more."""
    weights = [parameter for parameter in agent.critics.parameters() if parameter.dim() >= 2]
    return 2 * agent.algo.batch_size * sum(weight.numel() // max(weight.shape[-2:]) for weight in weights)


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
        self._metrics: Metrics = {}
        self._metric_buffers: Metrics = {}
        self._prepared: dict[tuple[Gather, ActorTurns], Callable[[], Metrics]] = {}
        self._how = HowItRan()

        precision = self._algo.algo_params.precision
        self._bfloat16 = has_bfloat16(device) if precision == "auto" else precision == "bfloat16"
        # The multiplications in one pass through the critics are a measure of how large the update's matmuls are.
        self._multiplications = rows * sum(parameter.numel() for parameter in agent.critics.parameters())
        self._compiler_options = compiler_options(device, rows)
        self._run_stages(compiled=False)

    def prepare(self, gathers: Sequence[Gather]) -> None:
        """Compiles and captures each kind of iteration that `train` can meet, and leaves the agent as it was.

        It needs no data, so it runs while the collector compiles its own step. It also chooses the matmul kernels for
        the whole process.
        """
        choose_matmul_kernels(self._device, self._multiplications)
        asked, on_cuda = self._algo.algo_params.use_compile, self._device.type == "cuda"
        if not (on_cuda if asked is None else asked):
            return
        steps = range(self._algo.algo_params.actor_every)
        all_turns = {self._actor_turns(step * self._algo.updates_per_step + self.count) for step in steps}
        kinds = list(itertools.product(gathers, sorted(all_turns)))
        before = {name: tensor.clone() for name, tensor in self.agent.state_dict().items()}

        def build(compiled: bool) -> list[Callable[[], Metrics]]:
            self._run_stages(compiled=compiled)
            return [partial(self._iterate, *kind) for kind in kinds]

        def undo() -> None:
            self.agent.load_state_dict(before)

        functions, self._how = accelerate(build, undo, compiled=True, graphed=on_cuda, required=bool(asked))
        self._prepared = dict(zip(kinds, functions, strict=True))

    def train(self, gather: Gather, iteration: int, share_of_time: float = 0.0) -> None:
        """Queues `updates_per_step` updates, each on its own slice of the gathered rows.

        The schedule follows the iterations or the run's time limit, whichever is nearer its end.
        """
        self._random.manual_seed(derive_seed(self._algo.seed, "updates", iteration))
        self._noise.normal_(generator=self._random)
        self.agent.schedule(max(iteration / self._algo.max_iterations, min(share_of_time, 1)))
        turns = self._actor_turns(self.count)
        self._metrics |= self._prepared[gather, turns]() if self._prepared else self._iterate(gather, turns)
        self.count += len(turns)

    def metrics(self) -> dict[str, float]:
        """Returns the metrics of the latest update. This waits for the device."""
        if not self._metrics:
            return {}
        metrics = self._metrics | self.agent.metrics()
        return dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))

    def execution(self) -> Execution:
        return Execution(**dict(self._how), precision="bfloat16" if self._bfloat16 else "float32")

    def _actor_turns(self, count: int) -> ActorTurns:
        every = self._algo.algo_params.actor_every
        return tuple((count + update) % every == 0 for update in range(self._algo.updates_per_step))

    def _run_stages(self, *, compiled: bool) -> None:
        self.agent.stage_runner = StageRunner(
            compiled=compiled, options=self._compiler_options, bfloat16_on=self._device if self._bfloat16 else None
        )

    def _iterate(self, gather: Gather, turns: ActorTurns) -> Metrics:
        metrics: Metrics = {}
        for batch, noise, with_actor in zip(self._batches(gather()), self._noise, turns, strict=True):
            metrics |= self.agent.update(batch, noise, with_actor)
        # The metrics are copied out of the graphs' shared memory, where the next kind of iteration would overwrite
        # them.
        for name in metrics.keys() - self._metric_buffers.keys():
            self._metric_buffers[name] = torch.empty_like(metrics[name])
        return {name: self._metric_buffers[name].copy_(metric) for name, metric in metrics.items()}

    def _batches(self, rows: Tensor) -> list[Batch]:
        """Makes all the updates' batches at once, which takes no more kernels than one would."""
        updates = self._algo.updates_per_step
        if self._mirror:
            index, sign = self._mirror
            rows = rows.unflatten(0, (updates, -1))
            rows = torch.cat((rows, rows.gather(2, index.expand_as(rows)).mul_(sign)), dim=1).flatten(0, 1)
        columns = self._layout.unpack(rows, self._algo.gamma)
        return [Batch(*parts) for parts in zip(*(column.chunk(updates) for column in columns), strict=True)]

    def _mirror_for(self, spec: EnvSpec) -> tuple[Tensor, Tensor]:
        if spec.symmetry is None:
            raise invalid("algo.use_symmetry needs a task with a left-right mirror, and this has none. Turn it off.")
        mirror = self._layout.mirror(spec.symmetry)
        index = torch.tensor(mirror.index, device=self._device)
        return index, torch.tensor(mirror.sign, dtype=torch.float32, device=self._device)
