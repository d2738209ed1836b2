"""The learner owns the agent and its replay, and takes them into and out of a checkpoint."""

import gc
import io
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from mpstrain.algorithms.agent import make_agent
from mpstrain.algorithms.updater import Updater, least_update_bytes
from mpstrain.api.errors import InputError, MpstrainError, Reason
from mpstrain.api.report import ReplayIngress
from mpstrain.config.config import Config
from mpstrain.config.keys import invalid
from mpstrain.env import EnvSpec
from mpstrain.host.files import write_atomically
from mpstrain.host.resources import Admission
from mpstrain.replay.channel import Channel
from mpstrain.replay.ingress import Rows
from mpstrain.replay.layout import DROPPED, GOES_ON, RowLayout
from mpstrain.replay.memory import Shape, leaves_room_to_train, wish
from mpstrain.replay.pipelines import DoubleBuffer, Resident, open_pipeline
from mpstrain.run import checkpoints, layout, snapshot
from mpstrain.run.checkpoints import group_of, host_copy, join_groups
from mpstrain.run.directory import RunDirectory
from mpstrain.training.saver import Contents

log = logging.getLogger(__name__)

_SAMPLED_OBSERVATIONS = 32
_PIPELINE_KEY, _SMOOTHNESS_KEY = "training.replay_pipeline", "algo.algo_params.smoothness"
# A checkpoint's whole state fits only a replay of the same shape, which these keys decide.
_REPLAY_KEYS = ("algo.num_envs", "algo.replay_buffer_n", "training.env_steps_per_sync")

_MIN_WINDOW = 10_000
_DUMPED_ROWS = 64


@dataclass(frozen=True)
class Peak:
    """Holds the policy that had the highest score in training so far."""

    score: float = -math.inf
    # It is None while the peak is one that an earlier attempt has saved.
    policy: snapshot.Snapshot | None = None

    @classmethod
    def stored_in(cls, directory: Path) -> "Peak":
        stored = snapshot.load_if_sound(directory / layout.PEAK_POLICY)
        return cls(stored.header.score) if stored and stored.header.score is not None else cls()


class TrainingClock:
    """Counts the time that all attempts have spent on iterations, against `training.max_minutes`."""

    def __init__(self, max_minutes: float | None) -> None:
        self.earlier_seconds = 0.0
        self._limit_s = 60 * (max_minutes or math.inf)
        self._started: float | None = None

    def start(self) -> None:
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return self.earlier_seconds + (0 if self._started is None else time.monotonic() - self._started)

    @property
    def share(self) -> float:
        return self.seconds / self._limit_s

    @property
    def seconds_left(self) -> float:
        return max(0, self._limit_s - self.seconds)


class Learner:
    def __init__(
        self,
        config: Config,
        spec: EnvSpec,
        device: torch.device,
        descriptor: int,
        directory: RunDirectory,
        admit: Admission | None = None,
    ) -> None:
        self.spec, self._layout = spec, RowLayout(spec)
        algo = config.algo
        self.iteration, self.last_iteration = 0, algo.max_iterations
        # The ring was last empty after this iteration.
        self._replay_start = 0
        self._iterations_to_fill = config.iterations_to_fill
        # Actions are uniform before this vector step.
        self.random_until = algo.learning_starts
        self.clock = TrainingClock(config.training.max_minutes)
        if _SMOOTHNESS_KEY in config.given and config.values[_SMOOTHNESS_KEY] and not spec.last_action:
            raise invalid(f"{_SMOOTHNESS_KEY} has no effect on a task whose spec gives no last_action. Remove it.")
        agent = make_agent(config, spec, device)
        shape = Shape.of(config, spec)
        measures = admit and device.type == "cuda"
        update_bytes = _measure_an_update(config, spec, shape, device) if measures else least_update_bytes(agent)
        self.config = _with_a_pipeline_that_fits(config, shape, device, update_bytes, admit)
        pipeline = self.config.values[_PIPELINE_KEY]
        self.pipeline = open_pipeline(pipeline, shape, agent.sampling(), algo.seed, device, least_update_bytes(agent))
        self.updater = Updater(agent, spec, device)
        self.channel = Channel(descriptor, shape.chunk, agent.policy)
        self.guard = NanGuard(self._layout, config.training.nan_guard.max_fraction, directory)
        self._publish_both()

    @property
    def first_update(self) -> int:
        """Returns the first iteration that has enough steps behind it to train."""
        return self._replay_start + self._iterations_to_fill + 1

    @property
    def refilled(self) -> bool:
        return self._replay_start > 0

    @property
    def env_steps(self) -> int:
        return self.iteration * self.config.training.env_steps_per_sync * self.pipeline.ring.num_envs

    def train(self) -> None:
        """Starts the next iteration's updates. On a GPU they run on while `commit` does."""
        if self.iteration + 1 >= self.first_update:
            self.updater.train(self.pipeline.take(), self.iteration + 1, self.clock.share)

    def commit(self) -> None:
        with self.channel.ingress.reading() as chunk:
            self.guard.inspect(chunk)
            self.pipeline.commit(chunk)
            self.updater.agent.observe(chunk[..., self._layout.reward], chunk[..., self._layout.status] == GOES_ON)
        self.iteration += 1
        if self.clock.share >= 1 and self.iteration >= self.first_update:
            # The next chunk is on its way, and the last must be asked for with its metrics.
            self.last_iteration = min(self.last_iteration, self.iteration + 2)
        self.prefetch()

    def prefetch(self) -> None:
        if self.iteration + 1 >= self.first_update:
            self.pipeline.prefetch(self.iteration + 1)

    def publish_weights(self) -> None:
        self.channel.publish_weights(self.iteration)

    def metrics(self) -> dict[str, float]:
        ring, own = self.pipeline.ring, self.updater.metrics()
        self.updater.agent.check(own)
        return {f"learner/{name}": value for name, value in own.items()} | {
            "replay/rows": ring.filled * ring.num_envs,
            "replay/ingress_occupancy": self.channel.ingress.occupancy,
            "replay/dropped_transitions": self.guard.dropped,
        }

    def ingress(self, *, closed: bool) -> ReplayIngress:
        return self.channel.ingress.evidence(self.pipeline.name, closed=closed)

    def policy_snapshot(self, mean_return: float | None, score: float | None = None) -> snapshot.Snapshot:
        weights, ring = host_copy(self.updater.agent.policy.state_dict()), self.pipeline.ring
        rows = ring.rows[torch.linspace(0, ring.filled * ring.num_envs - 1, _SAMPLED_OBSERVATIONS).long().numpy()]
        header = snapshot.Header(
            run=self.config,
            spec=self.spec,
            iteration=self.iteration,
            mean_return=mean_return,
            score=score,
            policy_sha256=snapshot.weights_sha256(weights),
        )
        return snapshot.Snapshot(header, weights, torch.tensor(rows[:, : self.spec.obs_dim]))

    def checkpoint(self, collector: bytes, mean_return: float | None, peak: Peak) -> Contents:
        """Returns a checkpoint's contents. `collector` is the collector's state after the same iteration."""
        policy = self.policy_snapshot(mean_return)
        counters = {
            "updates": self.updater.count,
            "dropped": self.guard.dropped,
            "random_until": self.random_until,
            "replay_start": self._replay_start,
            "seconds": self.clock.seconds,
        }
        loop = {name: torch.tensor(count) for name, count in counters.items()} | {"lagged": self.channel.weights}
        state = join_groups(
            {
                "agent": self.updater.agent.state_dict(),
                "loop": loop,
                "collector": safetensors.torch.load(collector),
            }
        )
        if not all(tensor.isfinite().all() for tensor in group_of(state, "agent").values()):
            raise diverged(self.iteration)
        return Contents(policy.header, safetensors.torch.save(state), policy.encode(), peak.policy)

    def restore(self, checkpoint: Path) -> tuple[snapshot.Header, bytes]:
        """Loads a checkpoint, and returns its header and the collector's part of its state."""
        header, state = self._open(checkpoint, _REPLAY_KEYS)
        if header.iteration > (planned := self.last_iteration):
            raise InputError(
                Reason.CONFIG_MISMATCH,
                f"{checkpoint} is at iteration {header.iteration}, past algo.max_iterations={planned}. Raise that.",
            )
        self._load(checkpoint, group_of(state, "agent"))
        self.iteration = header.iteration
        self.updater.count, self.guard.dropped = int(state["loop/updates"]), int(state["loop/dropped"])
        self.random_until = int(state["loop/random_until"])
        self.clock.earlier_seconds = float(state["loop/seconds"])
        if self.clock.share >= 1 and state["loop/updates"]:
            self.last_iteration = self.iteration
        self.channel.weights.copy_(state["loop/lagged"])
        self.channel.ingress.start_at(self.iteration)
        if checkpoints.has_replay(checkpoint):
            self._read_replay(checkpoint, int(state["loop/replay_start"]))
        elif self.iteration < self.last_iteration:
            log.warning("%s has no replay, so the run refills its replay before it trains on.", checkpoint)
            self._replay_start = self.iteration
        else:
            self._replay_start = int(state["loop/replay_start"])
        return header, safetensors.torch.save(group_of(state, "collector"))

    def take_weights(self, checkpoint: Path) -> None:
        stored = group_of(self._open(checkpoint, ())[1], "agent")
        for name, optimizer in self.updater.agent.optimizers().items():
            stored |= optimizer.state_dict(prefix=f"{name}.")
        self._load(checkpoint, stored)
        self.random_until = 0
        self._publish_both()

    def _read_replay(self, checkpoint: Path, start: int) -> None:
        self._replay_start, ring = start, self.pipeline.ring
        written = (self.iteration - start) * self.config.training.env_steps_per_sync
        checkpoints.read_replay(checkpoint, ring.memory(min(written, ring.capacity)))
        ring.restored(written)

    def _open(self, checkpoint: Path, same_keys: tuple[str, ...]) -> tuple[snapshot.Header, dict[str, Tensor]]:
        header = checkpoints.read_header(checkpoint)
        pairs = {"the algorithm": (header.run.algorithm, self.config.algorithm)}
        for size in ("obs_dim", "critic_obs_dim", "action_dim"):
            pairs[f"the task's {size}"] = getattr(header.spec, size), getattr(self.spec, size)
        pairs |= {key: (header.run.values[key], self.config.values[key]) for key in same_keys}
        if changes := [f"{name} was {old} and is now {new}" for name, (old, new) in pairs.items() if old != new]:
            hint = " Weights alone (training.init_weights_only) fit any replay." if same_keys else ""
            raise InputError(Reason.CONFIG_MISMATCH, f"{checkpoint} does not fit: {'; '.join(changes)}.{hint}")
        return header, checkpoints.read_state(checkpoint, header.run.algorithm)

    def _load(self, checkpoint: Path, state: Mapping[str, Tensor]) -> None:
        try:
            self.updater.agent.load_state_dict(state)
        except RuntimeError as error:
            first = str(error).splitlines()[1].strip()[:200]
            raise InputError(
                Reason.CONFIG_MISMATCH,
                f"{checkpoint} has other networks ({first}). Set algo.algo_params as in its run_config.json.",
            ) from None

    def _publish_both(self) -> None:
        for slot in range(2):
            self.channel.publish_weights(slot)


def _measure_an_update(config: Config, spec: EnvSpec, shape: Shape, device: torch.device) -> int:
    """Returns the GPU memory that an iteration's eager updates take at their peak.

    Compiled ones take less, but compiling may fail, and comes only after the replay is allocated.
    These train a spare agent, which stands for the copy of the real one that is kept during the capture.
    """
    try:
        rows = torch.zeros(shape.batch_rows, shape.layout.width, device=device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)
        Updater(make_agent(config, spec, device), spec, device).train(rows.detach, 1)
    except torch.OutOfMemoryError:
        raise InputError(
            Reason.INSUFFICIENT_MEMORY,
            f"{device} has no room for this member's update. Run fewer at once, or lower algo.batch_size.",
        ) from None
    peak = torch.cuda.max_memory_reserved(device)
    del rows
    gc.collect()
    torch.cuda.empty_cache()
    return peak - before


def _with_a_pipeline_that_fits(
    config: Config, shape: Shape, device: torch.device, update_bytes: int, admit: Admission | None
) -> Config:
    """Keeps a recipe's choice of the resident pipeline only where the device has room for it. A pack says so itself."""
    resident = config.values[_PIPELINE_KEY] == Resident.name
    may_choose = resident and _PIPELINE_KEY not in config.given
    if admit:
        has_room = admit(wish(shape, device, update_bytes, resident=resident, may_choose=may_choose))
    else:
        has_room = leaves_room_to_train(shape, device)
    if has_room or not may_choose:
        return config
    log.info("%s has no room for a copy of the replay, so each batch is uploaded, which is slower.", device)
    return replace(config, values={**config.values, _PIPELINE_KEY: DoubleBuffer.name})


def diverged(iteration: int) -> MpstrainError:
    return MpstrainError(
        Reason.NON_FINITE,
        f"the learner's numbers are NaN or infinite at iteration {iteration}; no checkpoint holds them. "
        "Lower algo.algo_params.learning_rate, or scale the task's observations and rewards.",
    )


class NanGuard:
    def __init__(self, layout: RowLayout, max_fraction: float, directory: RunDirectory) -> None:
        self.dropped = 0
        self._layout, self._max_fraction = layout, max_fraction
        self._directory = directory
        self._recent_share = 0.0

    @property
    def _dump(self) -> Path:
        return self._directory.path / layout.NAN_DUMP

    def inspect(self, chunk: Rows) -> None:
        """Blanks the dropped rows of `chunk`, so that no sum over it is spoiled."""
        layout = self._layout
        dropped = chunk[..., layout.status] == DROPPED
        count, window = int(np.count_nonzero(dropped)), max(_MIN_WINDOW, 10 * dropped.size)
        self._recent_share += (count - self._recent_share * dropped.size) / window
        if not count:
            return
        if not self.dropped:
            self._save(chunk[dropped][:_DUMPED_ROWS], np.nonzero(dropped)[1][:_DUMPED_ROWS])
        self.dropped += count
        chunk[dropped] = 0
        chunk[dropped, layout.status] = DROPPED
        if self._recent_share > self._max_fraction:
            raise MpstrainError(
                Reason.NON_FINITE,
                f"{self._recent_share:.2%} of recent transitions were NaN or infinite, over the limit of "
                f"training.nan_guard.max_fraction={self._max_fraction:g}. The first ones are in {self._dump}.",
            )

    def _save(self, rows: Rows, env_indices: np.ndarray) -> None:
        layout, data = self._layout, io.BytesIO()
        np.savez(
            data,
            world=env_indices,
            observation=rows[:, layout.before],
            action=rows[:, layout.action],
            reward=rows[:, layout.reward],
            next_observation=rows[:, layout.after],
        )
        write_atomically(self._dump, data.getvalue())
        log.warning(
            "environment %d gave NaN or infinity, and was reset. The step is in %s.", env_indices[0], self._dump
        )
