"""Declares the keys under `training` and `algo`. Each algorithm adds to `algo.algo_params` in its own file."""

import re
from typing import Annotated, Literal

from pydantic import Field, SerializeAsAny, field_validator

from mpstrain.config.keys import Settings

Pipeline = Literal["cpu_pinned_double_buffer", "gpu_resident"]
Positive = Annotated[int, Field(ge=1, lt=2**31)]
Width = Annotated[int, Field(ge=1, le=8192)]
Layers = Annotated[tuple[Width, ...], Field(min_length=1, max_length=16)]


class NanGuard(Settings):
    enabled: bool = Field(True, description="Drop a transition that is not finite, and reset its environment.")
    max_fraction: float = Field(
        0.01, ge=0, le=1, description="Fail once more than this share of recent transitions was dropped."
    )


class Training(Settings):
    device: str = Field("auto", description="The learner's device: auto, cpu, cuda, cuda:N, or mps (Apple's Metal).")
    cuda_process_sharing: Literal["mps"] | None = Field(
        None, description="mps: prove that CUDA MPS is in effect, or refuse to run."
    )
    replay_pipeline: Pipeline = Field(
        "cpu_pinned_double_buffer", description="How batches reach the device. It changes speed only."
    )
    collector_tensor_device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where the collector keeps its tensors when the simulator runs on the host."
    )
    devices: list[Annotated[int, Field(ge=0)]] | None = Field(
        None, min_length=1, description="The host's index of the GPU to use, as a list of one."
    )
    env_steps_per_sync: Positive = Field(1, description="Vector steps in an iteration.")
    max_minutes: float | None = Field(
        None, gt=0, le=10**6, description="Complete after this much training in all, with the schedule fitted to it."
    )
    log_dir: str | None = Field(None, min_length=1, description="The run directory. Unset: a new one under runs/.")
    no_play: bool = Field(False, description="Skip the evaluation at the end.")
    export_onnx: bool = Field(True, description="Write policy.onnx at the end.")
    nan_guard: NanGuard = NanGuard()
    logger: Literal["tensorboard", "wandb"] = Field(
        "tensorboard", description="wandb also sends the metrics to Weights & Biases."
    )
    init_from: str | None = Field(None, min_length=1, description="A run directory or checkpoint to start from.")
    init_weights_only: bool = Field(
        False, description="Take only the networks from init_from, and start at iteration 0."
    )
    keep_checkpoints: Positive = Field(2, description="How many of the newest checkpoints stay.")
    stall_timeout_s: float = Field(
        600, gt=0, le=10**6, description="Fail when an iteration takes longer. Start-up may take 30 minutes."
    )
    threads: Positive | None = Field(
        None, description="CPU threads for both processes together. Unset: the cgroup's limit."
    )

    @field_validator("device")
    @classmethod
    def _a_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,3})?", name := value.strip().lower()):
            raise ValueError("use auto, cpu, cuda, cuda:N, or mps (Apple's Metal, not CUDA MPS)")
        return name

    @field_validator("cuda_process_sharing", mode="before")
    @classmethod
    def _never_automatic(cls, value: object) -> object:
        if str(value).lower() == "auto":
            raise ValueError("a run never falls back from MPS silently. Use mps to require it, or null")
        return value

    @field_validator("devices", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, int) else value

    @field_validator("devices")
    @classmethod
    def _distinct(cls, value: list[int] | None) -> list[int] | None:
        if value and len(set(value)) < len(value):
            raise ValueError("each GPU may be named once")
        return value


class AlgoParams(Settings):
    use_compile: bool | None = Field(
        None, description="Compile, and on CUDA replay graphs. Unset: try that on CUDA, and fall back where it fails."
    )
    precision: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="The precision of the update's matmuls. auto is bfloat16 where the hardware has it."
    )
    learning_rate: float = Field(3e-4, gt=0, le=1, description="For the actor, critics and temperature.")
    actor_every: int = Field(1, ge=1, le=1000, description="Critic updates for each actor update.")
    n_step: int = Field(1, ge=1, le=100, description="Steps of real reward in a target.")


class Algo(Settings):
    """These defaults apply only to the keys that the task's recipe does not set."""

    seed: int = Field(1, ge=0, lt=2**63, description="Seeds everything.")
    num_envs: Positive = Field(16, description="Environments stepped together.")
    batch_size: Positive = Field(256, description="Rows in one update.")
    replay_buffer_n: Positive = Field(4096, description="Vector steps kept: capacity is this x num_envs.")
    learning_starts: int = Field(16, ge=0, lt=2**31, description="Vector steps before the first update.")
    updates_per_step: Positive = Field(1, description="Updates in an iteration.")
    max_iterations: Positive = Field(1000, description="Iterations to train for.")
    save_interval: int = Field(
        1000, ge=0, description="Iterations between checkpoints. 0: none by count. The end and a signal always save."
    )
    save_interval_s: float | None = Field(
        None, gt=0, le=10**6, description="Seconds between checkpoints, or more if they would cost over 1% of the time."
    )
    use_symmetry: bool = Field(False, description="Also train on the left-right mirror of each batch.")
    gamma: float = Field(0.99, ge=0, lt=1, description="The discount.")
    tau: float = Field(0.005, gt=0, le=1, description="How fast the target critics follow.")
    algo_params: SerializeAsAny[AlgoParams] = AlgoParams()


class Groups(Settings):
    """Holds every key but the task's own, which are those under `env`."""

    training: Training = Training()
    algo: Algo = Algo()
