"""The registry has one entry for each algorithm, task and simulator. No other module compares their names.

It needs no torch, so that the operator and the command line can check a request at once. Code that does need torch
is named as `module:attribute`, and is imported only when a run uses it. The keys that such code declares are known from
`keys.json`, which `make generate` writes.
"""

import difflib
import json
import operator
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from importlib import resources
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, create_model

from mpstrain.config import keys, recipes
from mpstrain.config.keys import Settings, invalid
from mpstrain.config.recipes import Recipe
from mpstrain.config.schema import Algo, AlgoParams, Groups
from mpstrain.config.task_options import IS_FILE, TrackingOptions, VelocityOptions, with_defaults

# A learner can be on these kinds of device. `mps` is Apple's Metal.
DeviceKind = Literal["cuda", "rocm", "mps", "cpu"]

_JSON_TYPES = {"integer": int, "number": float, "boolean": bool, "string": str, "null": type(None)}
_JSON_LIMITS = {
    "minimum": "ge",
    "maximum": "le",
    "exclusiveMinimum": "gt",
    "exclusiveMaximum": "lt",
    "minItems": "min_length",
    "maxItems": "max_length",
}


@dataclass(frozen=True)
class Algorithm:
    name: str
    # This names a subclass of mpstrain.algorithms.agent.Agent, whose file also declares its keys.
    agent: str

    def agent_class(self) -> Any:
        return pkgutil.resolve_name(self.agent)

    @cached_property
    def groups(self) -> type[Groups]:
        """Returns the model of every key but `env.*`."""
        fields: dict[str, Any] = {}
        for name, node in _declared_keys()["algorithms"][self.name].items():
            annotation = _annotation(node)
            fields[name] = annotation, TypeAdapter(annotation).validate_python(node["default"])
        params = create_model("AlgoParams", __base__=AlgoParams, **fields)
        algo = create_model("Algo", __base__=Algo, algo_params=(params, params()))
        return create_model("Groups", __base__=Groups, algo=(algo, algo()))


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
    # This names a subclass of mpstrain.robots.simulator.Simulator, if the built-in robots can run on it.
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
    recipe: Recipe
    # The first is the default for a learner on the host, and the second for a learner on CUDA.
    default_simulators: tuple[str, str]
    # A run that names no algorithm takes this one.
    algorithm: str = "sac"
    # The recipe has been seen to learn with these algorithms alone, and any other is refused. Empty: it suits all.
    proven_algorithms: tuple[str, ...] = ()
    other_simulators: tuple[str, ...] = ()
    # These are the keys of its kind of task. A robot's terms bring more.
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
        return self.base_options and with_defaults(self.base_options, _declared_keys()["tasks"].get(self.name, {}))

    @cached_property
    def defaults(self) -> dict[str, object]:
        """Returns the default of each `env.*` key. Those of a user's own task are not known."""
        return keys.defaults_of(self.options, "env") if self.options else {}

    @cached_property
    def file_keys(self) -> list[str]:
        """Returns the keys that name a file."""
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

_ON_TORCH = ("torch", "torch")
_BIND_WARP = "mpstrain.cuda.routing:bind_warp"
SIMULATORS = {
    entry.name: entry
    for entry in (
        Simulator("host", on_host=True),
        Simulator("gymnasium", on_host=True),
        Simulator("mujoco", on_host=True, implementation="mpstrain.robots.simulator:HostSimulator"),
        Simulator("motrix", on_host=True),
        Simulator("drake", on_host=True),
        Simulator("torch", learners=("cuda", "rocm", "mps", "cpu")),
        Simulator(
            "mjwarp",
            learners=("cuda", "cpu"),
            binder=_BIND_WARP,
            implementation="mpstrain.robots.mjwarp:WarpSimulator",
            gpu_scale=True,
        ),
        Simulator("newton", learners=("cuda", "cpu"), binder=_BIND_WARP, device_name_option="newton_device"),
        Simulator("isaacgym", device_index_option="isaacgym_device_id"),
        Simulator("isaacsim", device_index_option="isaacsim_device_id"),
        Simulator(
            "genesis",
            learners=("cuda", "cpu"),
            binder="mpstrain.cuda.routing:hide_other_gpus",
            device_index_option="genesis_device_id",
            takes_first_gpu=True,
        ),
    )
}


def _robot(name: str, task: str, options: type[Settings], recipe: Recipe) -> Task:
    factory, simulators = f"mpstrain.robots.{task}", ("mujoco", "mjwarp")
    return Task(name, factory, recipe, simulators, "fastsac", proven_algorithms=("fastsac",), base_options=options)


TASKS = {
    entry.name: entry
    for entry in (
        Task("pendulum", "mpstrain.tasks.pendulum:Pendulum", recipes.PENDULUM, _ON_TORCH, base_options=Settings),
        _robot("g1_walk_flat", "g1:G1_WALK", VelocityOptions, recipes.WALKING),
        _robot("go1_walk_flat", "go1:GO1_WALK", VelocityOptions, recipes.TROTTING),
        _robot("go2_walk_flat", "go2:GO2_WALK", VelocityOptions, recipes.THOROUGH_TROTTING),
        _robot("g1_motion_tracking", "g1:G1_TRACKING", TrackingOptions, recipes.TRACKING),
        Task(
            "gym:ID",
            "mpstrain.tasks.gym:build",
            default_simulators=("gymnasium", "gymnasium"),
            other_simulators=("host", "mujoco"),
            recipe=recipes.GENERAL,
            pattern=r"gym:\s*\S.*",
            video_keys={"env.render_mode": "rgb_array"},
        ),
        Task(
            "mjlab:ID",
            "mpstrain.tasks.mjlab:build",
            default_simulators=("mjwarp", "mjwarp"),
            recipe=recipes.TRACKING,
            algorithm="fastsac",
            pattern=r"mjlab:\s*\S.*",
            video_keys={"env.render_mode": "rgb_array"},
        ),
        Task(
            "module:factory",
            "mpstrain.tasks.own:build",
            default_simulators=_ON_TORCH,
            other_simulators=tuple(SIMULATORS),
            recipe=recipes.GENERAL,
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


def imported_module(task: str) -> str | None:
    """Returns the module that the task's name has imported, as in `module:factory` and `gym:module:ID`."""
    family, _, rest = task.partition(":")
    return family if find_task(task).needs_own_code else rest.strip().rpartition(":")[0] or None


def one_of(entries: Mapping[str, object]) -> str:
    """Lists the entries' names for a message, as in "a, b or c"."""
    *others, last = entries
    return f"{', '.join(others)} or {last}"


@cache
def _declared_keys() -> Any:
    """Returns each algorithm's parameters as JSON Schema, and the keys that each robot's terms bring, with defaults."""
    return json.loads(resources.files(__package__).joinpath("keys.json").read_bytes())


def _annotation(node: Mapping[str, Any]) -> Any:
    if "anyOf" in node:
        return reduce(operator.or_, map(_annotation, node["anyOf"]))
    if "enum" in node:
        return Literal[*node["enum"]]
    kind = tuple[_annotation(node["items"]), ...] if "items" in node else _JSON_TYPES[node["type"]]  # type: ignore[misc]
    limits = {ours: node[theirs] for theirs, ours in _JSON_LIMITS.items() if theirs in node}
    return Annotated[kind, Field(**limits)] if limits else kind
