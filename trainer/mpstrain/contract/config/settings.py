"""Defines the trainer's configuration: what a user asks for, and the checked settings that follow from it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Literal

from pydantic import Field, SerializeAsAny, create_model, field_validator

from mpstrain.contract.config import keys
from mpstrain.contract.config.algo_params import AlgoParams
from mpstrain.contract.config.keys import Settings, invalid
from mpstrain.contract.config.registry import TASKS, find_algorithm, find_simulator, find_task

Pipeline = Literal["cpu_pinned_double_buffer", "gpu_resident"]
Positive = Annotated[int, Field(ge=1, lt=2**31)]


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


@dataclass(frozen=True)
class TrainConfig:
    algorithm: str
    task: str
    simulator: str | None
    training: Training
    algo: Algo
    # These are the task's own keys, as given and with their `env.` prefix. Only the task can check them.
    env: Mapping[str, object]

    @property
    def iterations_to_fill(self) -> int:
        """Returns for how many iterations an empty replay is filled before the first update."""
        return -(-max(self.algo.learning_starts, 1) // self.training.env_steps_per_sync)

    def simulator_for(self, *, cuda: bool) -> str:
        """Returns the simulator that was named, or else the task's default for such a learner."""
        beside_the_host, beside_cuda = find_task(self.task).default_simulators
        return self.simulator or (beside_cuda if cuda else beside_the_host)

    def routed_like(self, facts: "TaskFacts") -> "TrainConfig":
        """Returns the configuration by which the devices are chosen, now that the task is known."""
        return replace(self, task=facts.like or self.task)

    def task_options(self) -> Settings | None:
        """Checks the `env.*` keys of a built-in task, and returns None for any other. Raises InputError."""
        return find_task(self.task).checked_options(self.env)

    def values(self) -> dict[str, object]:
        """Returns every setting under its dotted key."""
        tree = {"training": self.training.model_dump(mode="json"), "algo": self.algo.model_dump(mode="json")}
        return keys.flatten(tree) | dict(self.env)


@dataclass(frozen=True)
class TrainRequest:
    """A request is a run as the user gave it, from flags or from a resource. `overrides` has dotted keys."""

    task: str
    # If this is None, it is that of the run that is resumed or started from, or else the task's default.
    algorithm: str | None = None
    simulator: str | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)

    def argv(self) -> list[str]:
        """Returns the arguments of `mpstrain train` that mean this request."""
        algorithm = [f"--algo={self.algorithm}"] if self.algorithm else []
        simulator = [f"--sim={self.simulator}"] if self.simulator else []
        settings = [f"{key}={keys.as_text(value)}" for key, value in self.overrides.items()]
        return [*algorithm, f"--task={self.task}", *simulator, *settings]

    def likely_algorithm(self) -> str:
        """Returns the algorithm by whose keys the request is checked before its task has been imported.

        A user's own task takes the default of the built-in task that it is like, so any default's keys may be right.
        """
        if self.algorithm:
            return find_algorithm(self.algorithm).name
        task = find_task(self.task)
        defaults = [entry.algorithm for entry in (task, *(TASKS.values() if task.needs_own_code else ()))]
        given = {key for key in self.overrides if key.startswith("algo.algo_params.")}
        return next((name for name in defaults if given <= keys.known_keys(settings_model(name)).keys()), defaults[0])

    def config(self, recipe: Mapping[str, object] | None = None) -> TrainConfig:
        """Lays the request over `recipe`, and checks the result. Raises InputError."""
        algorithm, allowed = self.likely_algorithm(), find_task(self.task).simulators
        simulator = self.simulator.lower() if self.simulator else None
        if simulator and simulator not in allowed:
            raise invalid(f"task {self.task} cannot run on simulator {simulator!r:.80}. Use {' or '.join(allowed)}.")
        values = {**(recipe or {}), **self.overrides}
        env = {key: values.pop(key) for key in list(values) if key.startswith("env.")}
        built = keys.build(settings_model(algorithm), values)
        # The class made for one algorithm cannot be pickled for the collector; Algo itself can.
        config = TrainConfig(algorithm, self.task, simulator, built.training, Algo(**dict(built.algo)), env)
        _check_effect(config, self.overrides)
        return config


@dataclass(frozen=True)
class TaskFacts:
    """Holds what is known of a task once it has been imported."""

    # These are those of its `env.*` keys' defaults that a run can record.
    defaults: Mapping[str, object] = field(default_factory=dict)
    # A user's robot task takes the recipe, the algorithm and the default simulators of the built-in task of this name.
    like: str | None = None
    # If this is false, the recipe's use of the mirror is dropped.
    has_mirror: bool = True


def mps_obstacle(training: Training, simulator: str | None) -> str | None:
    """Says why these settings leave MPS nothing to share and how to change them, or returns None.

    The caller adds the other way out, which is to turn MPS off.
    """
    if training.device in ("cpu", "mps"):
        name = "the CPU" if training.device == "cpu" else "Apple's Metal, which is not CUDA MPS"
        return f"MPS needs the learner on CUDA, and training.device is {name}. Use cuda"
    if training.collector_tensor_device == "cpu":
        return "MPS needs the collector on CUDA, and training.collector_tensor_device is cpu. Use auto"
    if simulator and find_simulator(simulator).on_host:
        return f"MPS needs a simulator on the GPU, and {simulator} runs on the host. Use one such as mjwarp"
    return None


class _Groups(Settings):
    training: Training = Training()
    algo: Algo = Algo()


@cache
def settings_model(algorithm: str) -> type[_Groups]:
    """Returns the model of every key but `env.*`, for one algorithm."""
    params = find_algorithm(algorithm).params()
    algo = create_model("Algo", __base__=Algo, algo_params=(params, params()))
    return create_model("Keys", __base__=_Groups, algo=(algo, algo()))


def _check_effect(config: TrainConfig, given: Mapping[str, object]) -> None:
    training = config.training
    if training.init_weights_only and not training.init_from:
        raise invalid("training.init_weights_only has no effect without training.init_from. Set both.")
    if "training.nan_guard.max_fraction" in given and not training.nan_guard.enabled:
        raise invalid("training.nan_guard.max_fraction has no effect while the guard is off. Remove one.")
    if training.devices and training.device in ("cpu", "mps"):
        raise invalid(f"training.devices names a CUDA GPU, but training.device is {training.device}. Remove one.")
