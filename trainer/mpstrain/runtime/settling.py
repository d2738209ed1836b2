"""Settles every key of a run, from its request, its earlier attempts, its recipe and the defaults, in that order."""

import contextlib
import secrets
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from mpstrain.contract.config import keys, task_recipes
from mpstrain.contract.config.registry import find_task
from mpstrain.contract.config.settings import TaskFacts, TrainConfig, TrainRequest
from mpstrain.contract.report.errors import InputError
from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.version import VERSION
from mpstrain.host.origin import Origin, absolute
from mpstrain.results.run_files import RunConfig, built_in_task_values

# Under `training.`, only these keys change what is learned. Under `algo.`, all do but those in _NOT_LEARNING.
_LEARNING = ("training.env_steps_per_sync", "training.nan_guard.enabled")
_NOT_LEARNING = (
    "algo.max_iterations",
    "algo.save_interval",
    "algo.save_interval_s",
    "algo.algo_params.use_compile",
    "algo.algo_params.precision",
)


def check_request(request: TrainRequest) -> TrainConfig:
    """Makes the checks that need neither torch nor a device."""
    config = request.config()
    config.task_options()
    if config.training.logger == "wandb" and not find_spec("wandb"):
        raise keys.invalid("training.logger=wandb needs the package wandb. Install the wandb extra.")
    return config


def origin_of(stored: RunConfig | None) -> Origin:
    """A run keeps its first working directory for as long as that exists."""
    return stored.origin if stored and stored.origin and stored.origin.exists() else Origin.here()


def with_algorithm(request: TrainRequest, stored: RunConfig | None, facts: TaskFacts) -> TrainRequest:
    """A request that names no algorithm takes that of the networks that it goes on with, or else its task's default."""
    if request.algorithm:
        return request
    earlier = stored or _source(request.config())
    return replace(request, algorithm=(earlier or find_task(facts.like or request.task)).algorithm)


def recipe_of(request: TrainRequest, facts: TaskFacts, simulator: str, *, gpu: bool) -> dict[str, object]:
    # The algorithm's file imports torch, which a run may not do before its probe.
    from mpstrain.algorithms.building import recipe

    found = recipe(facts.like or request.task, request.likely_algorithm(), simulator, gpu=gpu)
    return found if facts.has_mirror else found | {"algo.use_symmetry": False}


def inherited(request: TrainRequest, stored: RunConfig | None, facts: TaskFacts) -> dict[str, object]:
    """Returns the values that the user left to the recipe or the task. They stay, on any device and in any release.

    Only the pipeline is chosen again, since it follows from the device and changes nothing but speed.
    """
    left = _left_by(stored) if stored else _left_by_the_source(request.config(), facts)
    left.pop("training.replay_pipeline", None)
    return left


def _left_by(run: RunConfig) -> dict[str, object]:
    """An algorithm's parameter that is newer than the run keeps its own default, which has no effect, in any recipe."""
    parameters = {key: value for key, value in run.config().values().items() if key.startswith("algo.algo_params.")}
    return {key: value for key, value in parameters.items() if key not in run.values} | run.not_given()


def _left_by_the_source(config: TrainConfig, facts: TaskFacts) -> dict[str, object]:
    """A run that starts from another of the same built-in or robot task keeps that run's task, which its networks fit.

    With the other's whole state it keeps the recipe too.
    """
    source = _source(config) if find_task(facts.like or config.task).options else None
    if not source or (source.task, source.algorithm) != (config.task, config.algorithm):
        return {}
    groups = ("env.",) if config.training.init_weights_only else ("env.", "algo.")
    return {key: value for key, value in _left_by(source).items() if key.startswith(groups)}


def _source(config: TrainConfig) -> RunConfig | None:
    """Returns the run in `training.init_from`. One that cannot be read is refused later, with its own message."""
    from mpstrain.results import snapshot

    with contextlib.suppress(InputError):
        if config.training.init_from:
            return snapshot.find(Path(config.training.init_from).expanduser()).header.run
    return None


def settle(
    request: TrainRequest, stored: RunConfig | None, simulator: str, *, gpu: bool, facts: TaskFacts | None = None
) -> RunConfig:
    """Returns the request with every key filled in. Raises InputError if it differs from what is to be resumed."""
    facts = facts or TaskFacts()
    request = with_algorithm(request, stored, facts)
    if stored:
        asked = {"algorithm": request.likely_algorithm(), "task": request.task, "simulator": simulator}
        _refuse_changes(request, {name: getattr(stored, name) for name in asked}, asked)
    earlier = inherited(request, stored, facts)
    _refuse_an_unproven_recipe(request, facts, earlier)
    defaults = recipe_of(request, facts, simulator, gpu=gpu)
    defaults |= {key: value for key, value in earlier.items() if not key.startswith("env.")}
    defaults |= keys.defaults_beneath(request.overrides, facts.defaults, earlier)
    if "algo.save_interval" in request.overrides:
        defaults.pop("algo.save_interval_s", None)
    config = request.config(defaults)
    _refuse_a_run_with_no_update(config)
    values = config.values() | (built_in_task_values(config) or {})
    if config.training.init_from:
        values["training.init_from"] = absolute(config.training.init_from)
    settled = RunConfig(
        mpstrain_version=VERSION,
        run_id=stored.run_id if stored else secrets.token_hex(8),
        algorithm=config.algorithm,
        task=config.task,
        simulator=simulator,
        given=list(request.overrides),
        values=values,
        origin=origin_of(stored),
    )
    if stored:
        _refuse_changes(request, _learning(stored, settled), _learning(settled, stored))
    return settled


def _refuse_an_unproven_recipe(request: TrainRequest, facts: TaskFacts, earlier: Mapping[str, object]) -> None:
    proven, algorithm = find_task(facts.like or request.task).proven_algorithms, request.likely_algorithm()
    lacking = [key for key in task_recipes.SIZES if key not in request.overrides and key not in earlier]
    if proven and algorithm not in proven and lacking:
        raise keys.invalid(
            f"{algorithm} has no recipe for {request.task}, because none has been seen to learn it. Name no algorithm "
            f"to get {proven[0]}, or set {', '.join(lacking)} yourself."
        )


def _refuse_a_run_with_no_update(config: TrainConfig) -> None:
    algo = config.algo
    if algo.max_iterations <= config.iterations_to_fill:
        raise keys.invalid(
            f"the run would end before its first update: algo.learning_starts={algo.learning_starts} puts that at "
            f"iteration {config.iterations_to_fill + 1}, and algo.max_iterations is {algo.max_iterations}. "
            "Lower the first, or raise the second."
        )


def _learning(run: RunConfig, other: RunConfig) -> dict[str, object]:
    return run.task_values(beside=other) | {
        key: value
        for key, value in run.config().values().items()
        if key in _LEARNING or (key.startswith("algo.") and key not in _NOT_LEARNING)
    }


def _refuse_changes(request: TrainRequest, stored: Mapping[str, object], asked: Mapping[str, object]) -> None:
    changes = [
        f"{key} was {keys.as_text(stored.get(key))} and is now {keys.as_text(asked.get(key))}"
        for key in sorted({*stored, *asked})
        if stored.get(key) != asked.get(key)
    ]
    if changes:
        raise InputError(
            Reason.CONFIG_MISMATCH,
            f"{request.overrides.get('training.log_dir')} holds a run of another configuration: {'; '.join(changes)}. "
            "Go on with --resume alone, or choose another training.log_dir; training.init_from can start it from "
            "this one.",
        )
