"""The two ways from the ring to a batch on the learner's device. They differ in speed only."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from mpstrain.contract.errors import InputError
from mpstrain.contract.reasons import Reason
from mpstrain.host import limits
from mpstrain.replay.ingress import Ingress, Rows
from mpstrain.replay.lanes import Lane, open_lane
from mpstrain.replay.layout import RowLayout
from mpstrain.replay.ring import Ring
from mpstrain.replay.sampler import Sampler, Sampling

# Left for the networks, the optimisers and the libraries that load later.
_HEADROOM_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Shape:
    layout: RowLayout
    num_envs: int
    # In vector steps.
    capacity: int
    chunk_steps: int
    batch_rows: int

    @property
    def chunk(self) -> tuple[int, int, int]:
        return self.chunk_steps, self.num_envs, self.layout.width

    @property
    def ring_bytes(self) -> int:
        return self.capacity * self.num_envs * self.layout.width * 4


class Pipeline(ABC):
    """Each iteration calls `take`, queues its updates, and then calls `commit` and `prefetch`.

    So no replay thread is at work between `take` and `prefetch`, which is when a CUDA graph is captured.
    """

    def __init__(self, shape: Shape, sampling: Sampling, seed: int, lane: Lane) -> None:
        self.ring = Ring(shape.layout, shape.capacity, shape.num_envs)
        self._shape = shape
        self._lane = lane
        self._sampler = Sampler(self.ring, sampling, seed)
        self._slot = 0
        self._batches: list[Tensor] = []

    def commit(self, chunk: Rows) -> None:
        self._lane.wait()
        self.ring.append(chunk)

    def prefetch(self, iteration: int) -> None:
        """Starts to prepare this iteration's batch, in the slot that the learner is not using."""
        self._slot ^= 1
        self._lane.submit(lambda: self._fill(self._slot, iteration))

    def take(self) -> Tensor:
        """The prefetched rows. They stay as they are until the next `take`."""
        self._lane.wait()
        self._lane.fence()
        return self._batches[self._slot]

    def close(self) -> None:
        self._lane.close()

    @abstractmethod
    def _fill(self, slot: int, iteration: int) -> None: ...

    def _gather(self, source: Tensor, out: Tensor, iteration: int) -> None:
        layout = self._shape.layout
        first = self._sampler.pick(len(out), iteration)
        torch.index_select(source, 0, torch.from_numpy(first).to(out.device), out=out)
        if chains := self._sampler.chain(first):
            last = torch.from_numpy(chains.last).to(out.device)
            out[:, layout.after] = source[:, layout.after].index_select(0, last)
            out[:, layout.reward : layout.fate] = torch.from_numpy(chains.reward_and_alive).to(out.device)


class DoubleBuffer(Pipeline):
    """Gathers on the host into one of two pinned slots, and uploads it while the other is in use."""

    def __init__(self, shape: Shape, sampling: Sampling, seed: int, lane: Lane) -> None:
        super().__init__(shape, sampling, seed, lane)
        self._staged = [lane.staging(shape.batch_rows, shape.layout.width) for _ in range(2)]
        self._batches = [staged.to(lane.device) for staged in self._staged]
        self._source = torch.from_numpy(self.ring.rows)

    def _fill(self, slot: int, iteration: int) -> None:
        self._gather(self._source, self._staged[slot], iteration)
        self._batches[slot].copy_(self._staged[slot], non_blocking=True)


class Resident(Pipeline):
    """Uploads only the new steps, to a full copy of the ring on the device, and gathers there."""

    def __init__(self, shape: Shape, sampling: Sampling, seed: int, lane: Lane) -> None:
        super().__init__(shape, sampling, seed, lane)
        self._copy = lane.memory(*self.ring.steps.shape)
        self._copied = 0
        self._staged = lane.staging(*shape.chunk)
        self._batches = [lane.memory(shape.batch_rows, shape.layout.width) for _ in range(2)]

    def _fill(self, slot: int, iteration: int) -> None:
        self._catch_up()
        self._gather(self._copy.flatten(0, 1), self._batches[slot], iteration)

    def _catch_up(self) -> None:
        ring = self.ring
        self._copied = max(self._copied, ring.written - ring.capacity)
        while self._copied < ring.written:
            start = self._copied % ring.capacity
            count = min(ring.written - self._copied, ring.capacity - start, len(self._staged))
            self._staged[:count] = torch.from_numpy(ring.steps[start : start + count])
            self._copy[start : start + count].copy_(self._staged[:count], non_blocking=True)
            self._copied += count
            if self._copied < ring.written:
                self._lane.drain()


def open_pipeline(name: str, shape: Shape, sampling: Sampling, seed: int, device: torch.device) -> Pipeline:
    """Raises InputError, before anything is allocated, if it would not fit."""
    lane = open_lane(device)
    resident = name == "gpu_resident"
    on_host = shape.ring_bytes + Ingress.size(shape.chunk)
    on_device = 2 * shape.batch_rows * shape.layout.width * 4 + (shape.ring_bytes if resident else 0)
    free_on_device = lane.free_bytes()
    if free_on_device is not None:
        other = ", or use training.replay_pipeline=cpu_pinned_double_buffer" if resident else ""
        _must_fit(name, on_device, free_on_device, f"on {device}", other)
    if free_on_device is None or not resident:
        on_host += on_device
    _must_fit(name, on_host, limits.free_memory(), "of host memory", ", or raise the memory limit")
    return (Resident if resident else DoubleBuffer)(shape, sampling, seed, lane)


def _must_fit(name: str, needed: int, free: int, where: str, other_fix: str) -> None:
    needed += _HEADROOM_BYTES
    if needed > free:
        raise InputError(
            Reason.INSUFFICIENT_MEMORY,
            f"replay ({name}) needs {needed:,} bytes ({needed / 2**30:.2f} GiB) {where}, and {free:,} are "
            f"free. Lower algo.replay_buffer_n, algo.num_envs or algo.batch_size{other_fix}.",
        )
