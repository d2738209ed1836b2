"""The registry has one entry for each algorithm, task and simulator. No other module compares their names.

It needs no torch, so that the operator and the command line can check a request at once. Code that does need torch
is named as `module:attribute`, and is imported only when a run uses it.
"""

import difflib
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from mpstrain.contract.config import keys, task_recipes
from mpstrain.contract.config.algo_params import AlgoParams
from mpstrain.contract.config.generated_tasks import DEFAULTS
from mpstrain.contract.config.keys import Settings, invalid
from mpstrain.contract.config.task_options import IS_FILE, TrackingOptions, VelocityOptions, with_defaults
from mpstrain.contract.config.task_recipes import Recipe

# A learner can be on these kinds of device. `mps` is Apple's Metal.
DeviceKind = Literal["cuda", "rocm", "mps", "cpu"]


@dataclass(frozen=True)
class Algorithm:
    name: str
    # This names a subclass of mpstrain.algorithms.agent.Agent, whose file also holds its keys and its recipes.
    agent: str

    def agent_class(self) -> Any:
        return pkgutil.resolve_name(self.agent)

    def params(self) -> type[AlgoParams]:
        """Returns the model of its keys, from the copy that `make generate` keeps free of torch."""
        from mpstrain.contract.config.generated_params import PARAMS

        return PARAMS[self.name]


@dataclass(frozen=True)
class Simulator:
    name: str
    # A simulator on the host steps there whatever the learner's device is, so it leaves MPS nothing to share.
    on_host: bool = False
    learners: tuple[DeviceKind, ...] = ("cuda",)
    # The collector calls this with its Route, before it touches CUDA.
    binder: str | None = None
    # These keys of `Context.simulator_options` tell the simulator its device, by name or by index.
    device_name_option: str | None = None
    device_index_option: str | None = None
    # Such a simulator takes the first visible GPU whatever it is told, so its binder hides the others.
    takes_first_gpu: bool = False
    # This names a subclass of mpstrain.simulators.base.Simulator, if the built-in robots can run on it.
    implementation: str | None = None
    # This is true if it steps thousands of environments at once on a GPU, so that replay is best kept there too.
    gpu_scale: bool = False


@dataclass(frozen=True)
class Task:
    # For a family of tasks, this shows the form of their names, and `pattern` matches them.
    name: str
    # The factory is called with the context and the checked `options`, as keywords. A family's factory gets the
    # context, the task's name and the raw keys instead.
    factory: str
    # The first is the default for a learner on the host, and the second for a learner on CUDA.
    default_simulators: tuple[str, str]
    recipe: Recipe
    # A run that names no algorithm takes this one.
    algorithm: str = "sac"
    # The recipe has been seen to learn with these algorithms alone, and any other is refused. Empty: it suits all.
    proven_algorithms: tuple[str, ...] = ()
    other_simulators: tuple[str, ...] = ()
    # These are the keys of its kind of task. A robot's terms bring more, which `make generate` copies into DEFAULTS.
    base_options: type[Settings] | None = None
    pattern: str | None = None
    # This is true if the task imports the user's own code, which must then be sent to a cluster.
    needs_own_code: bool = False
    # The task needs these `env.*` keys in order to render.
    video_keys: Mapping[str, object] = field(default_factory=dict)

    @property
    def simulators(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.default_simulators, *self.other_simulators)))

    @cached_property
    def options(self) -> type[Settings] | None:
        return self.base_options and with_defaults(self.base_options, DEFAULTS.get(self.name, {}))

    @property
    def file_keys(self) -> list[str]:
        """Returns the keys that name a file. Those of a user's own task are not known."""
        fields = keys.known_keys(self.options, "env.") if self.options else {}
        return [key for key, declared in fields.items() if IS_FILE in declared.metadata]

    def checked_options(self, given: Mapping[str, object]) -> Settings | None:
        """Checks the `env.*` keys, or returns None for a task that checks its own. Raises InputError."""
        return keys.build(self.options, given, "env.") if self.options else None


ALGORITHMS = {
    entry.name: entry
    for entry in (
        Algorithm("sac", "mpstrain.algorithms.sac:Sac"),
        Algorithm("fastsac", "mpstrain.algorithms.fastsac:FastSac"),
        Algorithm("flashsac", "mpstrain.algorithms.flashsac:FlashSac"),
        Algorithm("warpsac", "mpstrain.algorithms.warpsac:WarpSac"),
    )
}

_BIND_WARP = "mpstrain.devices.binding:bind_warp"
SIMULATORS = {
    entry.name: entry
    for entry in (
        Simulator("host", on_host=True),
        Simulator("gymnasium", on_host=True),
        Simulator("mujoco", on_host=True, implementation="mpstrain.simulators.host:HostSimulator"),
        Simulator("motrix", on_host=True),
        Simulator("drake", on_host=True),
        Simulator("torch", learners=("cuda", "rocm", "mps", "cpu")),
        Simulator(
            "mjwarp",
            learners=("cuda", "cpu"),
            binder=_BIND_WARP,
            implementation="mpstrain.simulators.mjwarp:WarpSimulator",
            gpu_scale=True,
        ),
        Simulator("newton", learners=("cuda", "cpu"), binder=_BIND_WARP, device_name_option="newton_device"),
        Simulator("isaacgym", device_index_option="isaacgym_device_id"),
        Simulator("isaacsim", device_index_option="isaacsim_device_id"),
        Simulator(
            "genesis",
            learners=("cuda", "cpu"),
            binder="mpstrain.devices.binding:hide_other_gpus",
            device_index_option="genesis_device_id",
            takes_first_gpu=True,
        ),
    )
}

TASKS = {
    entry.name: entry
    for entry in (
        Task(
            "pendulum",
            "mpstrain.tasks.pendulum:Pendulum",
            default_simulators=("torch", "torch"),
            recipe=task_recipes.PENDULUM,
            base_options=Settings,
        ),
        Task(
            "g1_walk_flat",
            "mpstrain.robots:G1_WALK",
            default_simulators=("mujoco", "mjwarp"),
            recipe=task_recipes.WALKING,
            algorithm="fastsac",
            proven_algorithms=("fastsac",),
            base_options=VelocityOptions,
        ),
        Task(
            "go1_walk_flat",
            "mpstrain.robots:GO1_WALK",
            default_simulators=("mujoco", "mjwarp"),
            recipe=task_recipes.TROTTING,
            algorithm="fastsac",
            proven_algorithms=("fastsac",),
            base_options=VelocityOptions,
        ),
        Task(
            "g1_motion_tracking",
            "mpstrain.robots:G1_TRACKING",
            default_simulators=("mujoco", "mjwarp"),
            recipe=task_recipes.TRACKING,
            algorithm="fastsac",
            proven_algorithms=("fastsac",),
            base_options=TrackingOptions,
        ),
        Task(
            "gym:ID",
            "mpstrain.tasks.gym:build",
            default_simulators=("gymnasium", "gymnasium"),
            other_simulators=("host", "mujoco"),
            recipe=task_recipes.GENERAL,
            pattern=r"gym:\s*\S.*",
            video_keys={"env.render_mode": "rgb_array"},
        ),
        Task(
            "mjlab:ID",
            "mpstrain.tasks.mjlab:build",
            default_simulators=("mjwarp", "mjwarp"),
            recipe=task_recipes.TRACKING,
            algorithm="fastsac",
            pattern=r"mjlab:\s*\S.*",
            video_keys={"env.render_mode": "rgb_array"},
        ),
        Task(
            "module:factory",
            "mpstrain.tasks.own:build",
            default_simulators=("torch", "torch"),
            other_simulators=tuple(SIMULATORS),
            recipe=task_recipes.GENERAL,
            pattern=r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*",
            needs_own_code=True,
        ),
    )
}


def find_algorithm(name: str) -> Algorithm:
    if name.lower() not in ALGORITHMS:
        raise invalid(f"unknown algorithm {name!r:.80}. Use one of {', '.join(ALGORITHMS)}.")
    return ALGORITHMS[name.lower()]


def find_simulator(name: str) -> Simulator:
    if name.lower() not in SIMULATORS:
        raise invalid(f"unknown simulator {name!r:.80}. Use one of {', '.join(SIMULATORS)}.")
    return SIMULATORS[name.lower()]


def find_task(name: str) -> Task:
    for entry in TASKS.values():
        if re.fullmatch(entry.pattern or re.escape(entry.name), name, re.DOTALL):
            return entry
    close = difflib.get_close_matches(name, [entry.name for entry in TASKS.values() if not entry.pattern], n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise invalid(f"unknown task {name!r:.80}.{hint} Use {one_of(TASKS)}.")


def one_of(entries: Mapping[str, object]) -> str:
    """Lists the entries' names for a message, as in "a, b or c"."""
    *others, last = entries
    return f"{', '.join(others)} or {last}"
