"""Works out how much memory a run's replay needs, so that one which cannot fit is refused before it is allocated."""

from dataclasses import dataclass
from typing import Self

import torch

from mpstrain.api.errors import InputError, Reason
from mpstrain.config.config import Config
from mpstrain.env import EnvSpec
from mpstrain.host import resources
from mpstrain.host.resources import Needs, Wish
from mpstrain.replay import streams
from mpstrain.replay.ingress import Ingress
from mpstrain.replay.layout import RowLayout

# At least this much is left for the networks, the optimisers and the libraries that load later.
_HEADROOM_BYTES = 128 * 2**20
# A run with the G1's GPU recipes may still allocate this much on the GPU once its replay is there.
_ROOM_TO_TRAIN_BYTES = 4 * 2**30
# A member has measured all else. This is for the code of its kernels and graphs, which is loaded later.
_KERNELS_BYTES = 256 * 2**20
_MANY_ENVIRONMENTS = 4096


@dataclass(frozen=True)
class Shape:
    layout: RowLayout
    num_envs: int
    # The capacity is counted in vector steps.
    capacity: int
    chunk_steps: int
    batch_rows: int

    @classmethod
    def of(cls, config: Config, spec: EnvSpec) -> Self:
        algo, steps = config.algo, config.training.env_steps_per_sync
        capacity = min(algo.replay_buffer_n, algo.max_iterations * steps)
        return cls(RowLayout(spec), algo.num_envs, capacity, steps, algo.batch_size * algo.updates_per_step)

    @property
    def chunk(self) -> tuple[int, int, int]:
        return self.chunk_steps, self.num_envs, self.layout.width

    @property
    def ring_bytes(self) -> int:
        return self.capacity * self.num_envs * self.layout.width * 4

    @property
    def batch_bytes(self) -> int:
        return self.batch_rows * self.layout.width * 4


def leaves_room_to_train(shape: Shape, device: torch.device) -> bool:
    """Returns whether a copy of the ring on the device leaves room to train, for a run that did not ask for one."""
    free = streams.free_bytes(device)
    return free is not None and shape.ring_bytes + shape.batch_bytes + _ROOM_TO_TRAIN_BYTES <= free


def refuse_what_no_task_could_fit(config: Config) -> None:
    """Very many environments may not even fit while they are built, so this check assumes the smallest task.

    Fewer are left to the later check, which knows the task's sizes and so can say how much is really needed.
    """
    if config.algo.num_envs > _MANY_ENVIRONMENTS:
        smallest = Shape.of(config, EnvSpec(obs_dim=1, action_low=[0], action_high=[1]))
        _must_fit_on_the_host(smallest.ring_bytes + Ingress.size(smallest.chunk))


def wish(shape: Shape, device: torch.device, update_bytes: int, *, resident: bool, may_choose: bool) -> Wish:
    """Returns what a member asks of its pack. With `may_choose`, it can do without the resident pipeline."""
    free = streams.free_bytes(device)

    def with_room(*, resident: bool) -> Needs:
        needs = _needs(shape, device, update_bytes, resident=resident)
        return Needs(needs.host + _HEADROOM_BYTES, 0 if free is None else needs.device + _KERNELS_BYTES)

    preferred = with_room(resident=True) if may_choose and free is not None else None
    return Wish(with_room(resident=resident and not may_choose), preferred, free)


def refuse_what_does_not_fit(shape: Shape, device: torch.device, update_bytes: int, *, resident: bool) -> None:
    needs, free_on_device = _needs(shape, device, update_bytes, resident=resident), streams.free_bytes(device)
    if free_on_device is not None:
        other = ", or use training.replay_pipeline=cpu_pinned_double_buffer" if resident else ""
        _must_fit(needs.device, free_on_device, f"on {device}", other)
    _must_fit_on_the_host(needs.host)


def _needs(shape: Shape, device: torch.device, update_bytes: int, *, resident: bool) -> Needs:
    on_host = shape.ring_bytes + Ingress.size(shape.chunk)
    on_device = update_bytes + shape.batch_bytes + (shape.ring_bytes if resident else shape.batch_bytes)
    has_own_memory = streams.free_bytes(device) is not None
    if has_own_memory and not resident:
        # The double buffer stages its two batches on the host.
        on_host += 2 * shape.batch_bytes
    if not has_own_memory or device.type == "mps":
        # The CPU and Apple's GPUs take their memory from the host's.
        on_host += on_device
    return Needs(on_host, on_device)


def _must_fit_on_the_host(needed: int) -> None:
    _must_fit(needed, resources.free_memory(), "of host memory", ", or raise the memory limit")


def _must_fit(needed: int, free: int, where: str, other_fix: str) -> None:
    needed += _HEADROOM_BYTES
    if needed > free:
        raise InputError(
            Reason.INSUFFICIENT_MEMORY,
            f"the run needs at least {needed:,} bytes ({needed / 2**30:,.2f} GiB) {where} for its replay and batches, "
            f"and {free:,} are free. Lower algo.replay_buffer_n, algo.num_envs or algo.batch_size{other_fix}.",
        )
