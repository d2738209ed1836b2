"""Two pipelines lead from the ring to a batch on the learner's device. They differ in speed only."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from mpstrain.config.schema import Pipeline as PipelineName
from mpstrain.cuda.device import pin
from mpstrain.replay import streams
from mpstrain.replay.ingress import Rows
from mpstrain.replay.memory import Shape, refuse_what_does_not_fit
from mpstrain.replay.ring import Ring, Sampler, Sampling

# A gather returns an iteration's rows. It only queues device work on fixed buffers, so a CUDA graph can hold it.
Gather = Callable[[], Tensor]


class Pipeline(ABC):
    """Each iteration calls `take`, queues its updates, and then calls `commit` and `prefetch`."""

    name: ClassVar[PipelineName]
    # These are all the functions that `take` can return.
    gathers: Sequence[Gather]

    def __init__(self, shape: Shape, sampling: Sampling, seed: int, stream: streams.ReplayStream) -> None:
        self.ring = Ring(shape.layout, shape.capacity, shape.num_envs)
        self._shape = shape
        self._stream = stream
        self._sampler = Sampler(self.ring, sampling, seed)
        self._slot = 0
        # These buffers hold the indices of the chosen rows and, for n-step returns, the last row of each chain with the
        # chain's totals.
        self._choice = [stream.staging(shape.batch_rows, dtype=torch.int64)]
        if sampling.n_step > 1:
            self._choice += [stream.staging(shape.batch_rows, dtype=torch.int64), stream.staging(shape.batch_rows, 2)]

    def pin(self) -> None:  # noqa: B027
        """Pins the ring, if uploads come straight from it. That takes seconds, so a run chooses when it happens."""

    def commit(self, chunk: Rows) -> None:
        self._stream.wait()
        self.ring.append(chunk)

    def prefetch(self, iteration: int) -> None:
        """Starts to prepare this iteration's batch. What the learner has taken stays as it is."""
        self._slot = (self._slot + 1) % len(self.gathers)
        self._stream.submit(lambda: self._prepare(iteration))

    def take(self) -> Gather:
        """Returns the function that gives the prefetched rows. Call it before the next `prefetch`."""
        self._stream.wait()
        self._stream.fence()
        return self.gathers[self._slot]

    def close(self) -> None:
        self._stream.close()

    def sample(self, iteration: int) -> None:
        first = self._sampler.pick(self._shape.batch_rows, iteration)
        for buffer, values in zip(self._choice, (first, *(self._sampler.chain(first) or ())), strict=True):
            buffer.numpy()[:] = values

    @abstractmethod
    def gather(self) -> Tensor:
        """Puts the sampled rows side by side."""

    @abstractmethod
    def upload(self) -> None:
        """Starts to copy to the device what it needs of this iteration."""

    @abstractmethod
    def _prepare(self, iteration: int) -> None:
        """Does the operations that must come before `take`."""

    def _select(self, rows: Tensor, choice: Sequence[Tensor], out: Tensor) -> Tensor:
        layout, (first, *chains) = self._shape.layout, choice
        torch.index_select(rows, 0, first, out=out)
        if chains:
            last, reward_and_alive = chains
            out[:, layout.after] = rows[last, layout.after]
            out[:, layout.reward : layout.status] = reward_and_alive
        return out


class DoubleBuffer(Pipeline):
    """Gathers on the host into one of two pinned slots, and uploads it while the other is in use."""

    name = "cpu_pinned_double_buffer"

    def __init__(self, shape: Shape, sampling: Sampling, seed: int, device: torch.device) -> None:
        super().__init__(shape, sampling, seed, streams.open_stream(device, long_jobs=True))
        self._staged = [self._stream.staging(shape.batch_rows, shape.layout.width) for _ in range(2)]
        self._batches = [staged.to(device) for staged in self._staged]
        self._rows = torch.from_numpy(self.ring.rows)
        self.gathers = [partial(self._batches.__getitem__, slot) for slot in range(2)]

    def gather(self) -> Tensor:
        return self._select(self._rows, self._choice, self._staged[self._slot])

    def upload(self) -> None:
        self._batches[self._slot].copy_(self._staged[self._slot], non_blocking=True)

    def _prepare(self, iteration: int) -> None:
        self.sample(iteration)
        self.gather()
        self.upload()


class Resident(Pipeline):
    """Uploads only the new steps and the chosen indices. The learner gathers from a copy of the ring on the device."""

    name = "gpu_resident"

    def __init__(self, shape: Shape, sampling: Sampling, seed: int, device: torch.device) -> None:
        super().__init__(shape, sampling, seed, streams.open_stream(device, long_jobs=False))
        self._is_pinned = False
        self._steps = torch.from_numpy(self.ring.steps)
        self._copy = self._stream.memory(*self.ring.steps.shape)
        self._copied = 0
        self._choice_on_device = [buffer.to(device) for buffer in self._choice]
        self._batch = self._stream.memory(shape.batch_rows, shape.layout.width)
        self.gathers = [self.gather]

    def pin(self) -> None:
        if not self._is_pinned:
            pin(self.ring.steps, self._stream.device)
            self._is_pinned = True

    def gather(self) -> Tensor:
        return self._select(self._copy.flatten(0, 1), self._choice_on_device, self._batch)

    def upload(self) -> None:
        self.pin()
        ring = self.ring
        self._copied = max(self._copied, ring.written - ring.capacity)
        while self._copied < ring.written:
            start = self._copied % ring.capacity
            stop = min(start + ring.written - self._copied, ring.capacity)
            self._copy[start:stop].copy_(self._steps[start:stop], non_blocking=True)
            self._copied += stop - start
        for on_device, buffer in zip(self._choice_on_device, self._choice, strict=True):
            on_device.copy_(buffer, non_blocking=True)

    def _prepare(self, iteration: int) -> None:
        self.sample(iteration)
        self.upload()


def open_pipeline(
    name: str, shape: Shape, sampling: Sampling, seed: int, device: torch.device, update_bytes: int = 0
) -> Pipeline:
    """Opens the named pipeline. If it would not fit beside an update, this raises InputError and allocates nothing."""
    resident = name == Resident.name
    refuse_what_does_not_fit(shape, device, update_bytes, resident=resident)
    return (Resident if resident else DoubleBuffer)(shape, sampling, seed, device)
