"""Resolves a request into a `Config`. Each key comes from the request, or else a stored run, the recipe or the task."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

from mpstrain.api.errors import InputError, Reason
from mpstrain.config import keys, recipes
from mpstrain.config.config import Config, WorkingDirectory, absolute, with_paths
from mpstrain.config.registry import Task, find_algorithm, find_simulator, find_task
from mpstrain.config.request import Request, checked_values
from mpstrain.config.task_options import RIDGES, ROOM_KEYS, TERRAINS_OF_KEY, terms_off

_PIPELINE, _VALUE_RANGE = "training.replay_pipeline", "algo.algo_params.value_range"
# Under `training.`, only these keys change what is learned. Under `algo.`, all do but those in _NOT_LEARNING.
_LEARNING = ("training.env_steps_per_sync", "training.nan_guard.enabled")
_NOT_LEARNING = (
    "algo.max_iterations",
    "algo.save_interval",
    "algo.save_interval_s",
    "algo.algo_params.use_compile",
    "algo.algo_params.precision",
)


@dataclass(frozen=True)
class TaskFacts:
    """Holds what is known of a task once it has been imported."""

    # These are those of its `env.*` keys' defaults that a run can record.
    defaults: Mapping[str, object] = field(default_factory=dict)
    # A user's robot task takes the recipe, the algorithm and the default simulators of the built-in task of this name.
    like: str | None = None
    # If this is false, the recipe's use of the mirror is dropped.
    has_mirror: bool = True
    # A factory computes the defaults of these keys, perhaps from the environment, so a run does not record them.
    computed: Collection[str] = ()
    # This gives the SHA-256 of each of the user's own modules.
    modules: Mapping[str, str] = field(default_factory=dict)
    # The user's task gives these keys other defaults than the task that it is like, so no terrain changes them.
    chosen: Collection[str] = ()

    def is_edited_since(self, run: Config) -> bool:
        recorded = run.inputs.modules if run.inputs else {}
        return any(self.modules.get(name, entry.sha256) != entry.sha256 for name, entry in recorded.items())

    def defaults_for(self, given: Collection[str], recorded: Mapping[str, object]) -> dict[str, object]:
        """Returns the defaults as a run has recorded them, without those that the given keys replace."""
        defaults = {**self.defaults, **{key: None for key in self.computed if key in recorded}}
        return keys.defaults_beneath(given, defaults, recorded)


def check_here(request: Request) -> dict[str, Any]:
    """Does what `Request.check` does, and also refuses what this machine lacks."""
    values = request.check()
    if values["training.logger"] == "wandb" and not find_spec("wandb"):
        raise keys.invalid("training.logger=wandb needs the package wandb. Install the wandb extra.")
    return values


def resolve(
    request: Request,
    stored: Config | None,
    task: TaskFacts,
    *,
    simulator: str,
    device: str,
    init_from: Config | None = None,
    started_in: WorkingDirectory | None = None,
) -> Config:
    """Returns the request with every key filled in. Raises InputError if it differs from what is to be resumed.

    `stored` is the run that it resumes, `device` the learner's, and `init_from` the run in `training.init_from`.
    """
    entry, earlier = find_task(task.like or request.task), stored or init_from
    algorithm = find_algorithm(request.algorithm or (earlier or entry).algorithm).name
    if stored:
        asked = {"algorithm": algorithm, "task": request.task, "simulator": simulator}
        _refuse_changes(request, {name: getattr(stored, name) for name in asked}, asked)
        unrecorded = {key: default for key, default in task.defaults.items() if key not in stored.values}
        kept = terms_off(unrecorded) | _left_to_defaults(stored)
    elif init_from and entry.options and (init_from.task, init_from.algorithm) == (request.task, algorithm):
        # The networks fit that run's task. With its whole state, its recipe is kept too.
        groups = ("env.",) if request.training.init_weights_only else ("env.", "algo.")
        kept = {key: value for key, value in _left_to_defaults(init_from).items() if key.startswith(groups)}
        if task.is_edited_since(init_from):
            kept = keys.under("algo", kept)
    else:
        kept = {}
    _refuse_an_unproven_recipe(request, entry, algorithm, kept)

    recipe = entry.recipe.keys(algorithm)
    if entry.recipe.replay_on_the_gpu and "cuda" in device and find_simulator(simulator).gpu_scale:
        recipe[_PIPELINE] = "gpu_resident"
    task, recipe = for_the_terrain(task, entry, recipe, {**kept, **request.overrides})
    if not task.has_mirror:
        recipe["algo.use_symmetry"] = False
    defaults = recipe | {key: value for key, value in kept.items() if not key.startswith("env.")}
    defaults |= task.defaults_for(request.overrides, kept)
    if "algo.save_interval" in request.overrides:
        defaults.pop("algo.save_interval_s", None)
    values = with_paths(
        request.task, checked_values(request.task, algorithm, {**defaults, **request.overrides}), absolute
    )
    if values["training.init_from"]:
        values["training.init_from"] = absolute(values["training.init_from"])
    if entry.base_options and task.defaults:
        new = request.overrides.keys() - (earlier.given if earlier else ())
        refuse_keys_with_no_effect(new, values, simulator)
        has_raw_atoms = _VALUE_RANGE in values and values.get("algo.algo_params.scale_rewards") is False
        if has_raw_atoms and _VALUE_RANGE not in (*request.overrides, *kept):
            values[_VALUE_RANGE] *= max(1, _largest_return(values) / _largest_return(entry.defaults | recipe))

    that_run = "run_config.json" if stored else "the run in training.init_from"
    sources = (
        {"simulator": f"the task's default on {device}", "algorithm": that_run if earlier else "the task's default"}
        | dict.fromkeys(task.defaults, "the task's default")
        | dict.fromkeys(recipe, "the recipe")
        | dict.fromkeys(kept, that_run)
        | dict(request.sources)
    )
    config = Config(
        request.task,
        algorithm,
        simulator,
        values,
        given=list(request.overrides),
        run_id=stored.run_id if stored else secrets.token_hex(8),
        started_in=started_in,
        sources=sources,
    )
    _refuse_a_run_with_no_update(config)
    if stored:
        _refuse_changes(request, _learning(stored, beside=config), _learning(config, beside=stored))
    return config


def for_the_terrain(
    task: TaskFacts, entry: Task, recipe: Mapping[str, Any], given: Mapping[str, object]
) -> tuple[TaskFacts, dict[str, object]]:
    """Returns the task's defaults and its recipe as they are on the ground that the run has."""
    if {**task.defaults, **given}.get("env.terrain") not in RIDGES:
        return task, dict(recipe)

    def scaled(values: Mapping[str, Any]) -> dict[str, object]:
        factors = entry.recipe.factors_on_ridges
        changed = {
            key: type(values[key])(round(values[key] * factors[key], 6)) for key in factors.keys() & values.keys()
        }
        changed |= entry.recipe.on_ridges
        return {key: value if key in task.chosen else changed.get(key, value) for key, value in values.items()}

    return replace(task, defaults=scaled(task.defaults)), scaled(recipe)


def refuse_changes_to(stored: Config, request: Request) -> None:
    """Refuses what `resolve` is sure to, before the task has been imported."""
    facts = TaskFacts(keys.under("env", stored.not_given()))
    asked = request.over(stored.request())
    resolve(asked, stored, facts, simulator=asked.simulator_for(cuda=False), device="cpu")


def refuse_keys_with_no_effect(given: Collection[str], values: Mapping[str, object], simulator: str) -> None:
    """Checks these keys of a robot's task. `values` holds all of its keys, perhaps still as text."""

    def value(key: str) -> str:
        return keys.as_text(keys.parse_value(keys.as_text(values.get(key)))).lower()

    switch = "env.randomize.enabled"
    off = {"env.stiff_joints": ("null",), "env.stiffness": ("1", "1.0")}
    unused = [key for key, words in off.items() if value(key) in words]
    for key in given:
        if key in ROOM_KEYS and not find_simulator(simulator).gpu_scale:
            why = f"in {simulator}, which always has room"
        elif key in TERRAINS_OF_KEY and value("env.terrain") not in TERRAINS_OF_KEY[key]:
            why = f"while env.terrain is {value('env.terrain')}"
        elif key.startswith("env.randomize.") and key != switch and value(switch) == "false":
            why = f"while {switch} is false"
        elif key in off and unused and key not in unused:
            why = f"while {unused[0]} is {value(unused[0])}"
        else:
            continue
        raise keys.invalid(f"{key} has no effect {why}. Remove it.")


def _largest_return(values: Mapping[str, Any]) -> float:
    """Returns what a robot's rewards would add up to if each gave 1, but for a constant factor.

    A recipe's atoms span its own task's returns. They must grow with larger weights or a longer horizon.
    """
    weights = [keys.parse_value(keys.as_text(value)) for value in keys.under("env.rewards", values).values()]
    paid = sum(weight for weight in weights if isinstance(weight, int | float) and weight > 0)
    return (paid or 1) / (1 - float(values["algo.gamma"]))


def _left_to_defaults(run: Config) -> dict[str, object]:
    """Returns the values that the user left to the recipe or the task. They stay, on any device and in any release.

    A parameter that is newer than the run keeps the algorithm's own default, which has no effect, in any recipe. Only
    the pipeline is chosen again, since it follows from the device and changes nothing but speed.
    """
    values = keys.values_of(run.algo.algo_params, "algo.algo_params.") | dict(run.values)
    return {key: value for key, value in values.items() if key not in (*run.given, _PIPELINE)}


def _refuse_an_unproven_recipe(request: Request, entry: Task, algorithm: str, kept: Mapping[str, object]) -> None:
    proven = entry.proven_algorithms
    lacking = [key for key in recipes.SIZES if key not in request.overrides and key not in kept]
    if proven and algorithm not in proven and lacking:
        raise keys.invalid(
            f"{algorithm} has no recipe for {request.task}, because none has been seen to learn it. Name no algorithm "
            f"to get {proven[0]}, or set {', '.join(lacking)} yourself."
        )


def _refuse_a_run_with_no_update(config: Config) -> None:
    algo = config.algo
    if algo.max_iterations <= config.iterations_to_fill:
        raise keys.invalid(
            f"the run would end before its first update: algo.learning_starts={algo.learning_starts} puts that at "
            f"iteration {config.iterations_to_fill + 1}, and algo.max_iterations is {algo.max_iterations}. "
            "Lower the first, or raise the second."
        )


def _learning(run: Config, beside: Config) -> dict[str, object]:
    """Returns the values that decide what the run learns."""
    values = keys.values_of(run.training, "training.") | keys.values_of(run.algo, "algo.")
    return run.task_values(beside) | {
        key: value
        for key, value in values.items()
        if key in _LEARNING or (key.startswith("algo.") and key not in _NOT_LEARNING)
    }


def _refuse_changes(request: Request, stored: Mapping[str, object], asked: Mapping[str, object]) -> None:
    changes = [
        f"{key} was {keys.as_text(stored.get(key))} and is now {keys.as_text(asked.get(key))}"
        for key in sorted({*stored, *asked})
        if stored.get(key) != asked.get(key)
    ]
    if changes:
        raise InputError(
            Reason.CONFIG_MISMATCH,
            f"{request.training.log_dir} holds a run of another configuration: {'; '.join(changes)}. "
            "Go on with --resume alone, or choose another training.log_dir; training.init_from can start it from "
            "this one.",
        )
