"""A request is a run as the user gave it, from flags, a resource or Python, with only the keys that they set."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from mpstrain.config import keys
from mpstrain.config.keys import invalid
from mpstrain.config.registry import TASKS, find_algorithm, find_simulator, find_task
from mpstrain.config.schema import Training


@dataclass(frozen=True)
class Request:
    task: str
    # If this is None, it is that of the run that is resumed or started from, or else the task's default.
    algorithm: str | None = None
    simulator: str | None = None
    overrides: Mapping[str, object] = field(default_factory=dict)
    # This says where each of its `names` was given.
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def names(self) -> list[str]:
        """Returns all that it sets: its keys, and those of task, algorithm and simulator that it names."""
        return [*(name for name in ("task", "algorithm", "simulator") if getattr(self, name)), *self.overrides]

    @cached_property
    def training(self) -> Training:
        """Returns the keys that choose the devices and the run directory, which come before the task is imported."""
        return keys.build(Training, keys.under("training", self.overrides), "training.")

    def given_in(self, source: str) -> Self:
        return replace(self, sources=dict.fromkeys(self.names, source))

    def with_keys(self, overrides: Mapping[str, object]) -> Self:
        return replace(self, overrides={**self.overrides, **overrides})

    def over(self, base: "Request") -> "Request":
        """Returns `base` with all that this request sets."""
        names = self.task or base.task, self.algorithm or base.algorithm, self.simulator or base.simulator
        return Request(*names, {**base.overrides, **self.overrides}, {**base.sources, **self.sources})

    def argv(self) -> list[str]:
        """Returns the arguments of `mpstrain train` that mean this request."""
        algorithm = [f"--algo={self.algorithm}"] if self.algorithm else []
        simulator = [f"--sim={self.simulator}"] if self.simulator else []
        settings = [f"{key}={keys.as_text(value)}" for key, value in self.overrides.items()]
        return [*algorithm, f"--task={self.task}", *simulator, *settings]

    def simulator_for(self, *, cuda: bool) -> str:
        """Returns the simulator that was named, or else the task's default for such a learner."""
        beside_the_host, beside_cuda = find_task(self.task).default_simulators
        return self.simulator.lower() if self.simulator else beside_cuda if cuda else beside_the_host

    def likely_algorithm(self) -> str:
        """Returns the algorithm by whose keys the request is checked before its task has been imported.

        A user's own task takes the default of the built-in task that it is like, so any default's keys may be right.
        """
        if self.algorithm:
            return find_algorithm(self.algorithm).name
        task = find_task(self.task)
        defaults = [entry.algorithm for entry in (task, *(TASKS.values() if task.needs_own_code else ()))]
        given = keys.under("algo.algo_params", self.overrides).keys()
        fitting = (name for name in defaults if given <= keys.known_keys(find_algorithm(name).groups).keys())
        return next(fitting, defaults[0])

    def check(self) -> dict[str, Any]:
        """Makes the checks that need no torch. Returns its keys' values, over the plain defaults. Raises InputError."""
        algorithm, allowed = self.likely_algorithm(), find_task(self.task).simulators
        if self.simulator and (simulator := self.simulator.lower()) not in allowed:
            raise invalid(f"task {self.task} cannot run on simulator {simulator!r:.80}. Use {' or '.join(allowed)}.")
        values = checked_values(self.task, algorithm, self.overrides)
        if values["training.init_weights_only"] and not values["training.init_from"]:
            raise invalid("training.init_weights_only has no effect without training.init_from. Set both.")
        if "training.nan_guard.max_fraction" in self.overrides and not values["training.nan_guard.enabled"]:
            raise invalid("training.nan_guard.max_fraction has no effect while the guard is off. Remove one.")
        if values["training.devices"] and (device := values["training.device"]) in ("cpu", "mps"):
            raise invalid(f"training.devices names a CUDA GPU, but training.device is {device}. Remove one.")
        return values


def checked_values(task: str, algorithm: str, given: Mapping[str, object]) -> dict[str, Any]:
    """Returns every key's value, as a run records it. Keys that only the task itself can check stay as they are."""
    env = keys.under("env", given)
    groups = keys.build(find_algorithm(algorithm).groups, {key: given[key] for key in given if key not in env})
    options = find_task(task).checked_options(env)
    return keys.values_of(groups) | (keys.values_of(options, "env.") if options else env)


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
