"""A task is a robot, a command and a list of terms. Its keys, sizes, mirror and metrics all follow from that list."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from mpstrain.config import keys
from mpstrain.config.keys import Settings
from mpstrain.config.task_options import RobotOptions, with_defaults
from mpstrain.env import Context, Environment, Keep, keep_nothing
from mpstrain.robots.commands import CommandKind
from mpstrain.robots.environment import RobotEnvironment
from mpstrain.robots.model import RobotModel
from mpstrain.robots.robot import Robot, refusal
from mpstrain.robots.terms import Command, Event, Observed, Reward, Term, Termination


class FromModel(NamedTuple):
    """Is a key's default that depends on the robot's model, which is read only when the task is used."""

    # This stands in until then, and gives the key its type.
    placeholder: object
    value: Callable[[RobotModel], object]


@dataclass(frozen=True, kw_only=True)
class Task:
    """Start from a built-in task, `velocity_task` or `tracking_task`. Each method returns a new task."""

    robot: Robot
    terms: tuple[Term, ...]
    # A run takes the recipe and the simulators of the built-in task of this name.
    like: str
    _command: CommandKind
    _defaults: Mapping[str, object] = field(default_factory=dict)

    def with_terms(self, *terms: Term) -> Self:
        """Adds the terms. One that has the kind and the name of an earlier one takes its place."""
        for term in terms:
            if not isinstance(term, Term):
                raise refusal(f"{term!r:.80} is not a term. Wrap a function as in Reward('name', function, 1.0).")
            for name in (term.name, *term.parameters):
                if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or hasattr(Settings, name):
                    raise refusal(f"{name!r:.80} cannot be part of a key. Use another name, of letters, digits and _.")
        joined = {(type(term), term.name): term for term in (*self.terms, *terms)}
        _refuse_clashing_parameters(joined.values())
        return self._with(tuple(joined.values()), new=terms)

    def without(self, *names: str) -> Self:
        """Removes the terms of these names."""
        known = dict.fromkeys(term.name for term in self.terms)
        if unknown := [name for name in names if name not in known]:
            raise refusal(f"the task has no term {unknown[0]}. It has {', '.join(known)}.")
        return self._with(tuple(term for term in self.terms if term.name not in names))

    def with_keys(self, defaults: Mapping[str, object]) -> Self:
        """Gives `env.*` keys other defaults, as in `{"env.rewards.alive": 5, "env.terrain": "rough"}`."""
        given = keys.flatten(defaults)
        checked = keys.values_of(keys.build(options_model(self), given, "env."), "env.")
        return replace(self, _defaults={**self._defaults, **{key: checked[key] for key in given}})

    def __call__(self, context: Context, **options: Any) -> Environment:
        """Builds the environments. `options` are the `env.*` keys, nested as for any task's factory."""
        given = keys.flatten({"env": options})
        checked = keys.build(options_model(self), given, "env.")
        if self._left_to_the_model().keys() - given.keys():
            fitted = fitted_defaults(self, checked.model_file, context._keep)
            checked = keys.build(options_model(self), fitted | given, "env.")
        return RobotEnvironment(context, self.robot, self._command, self.terms, checked)

    def _left_to_the_model(self) -> dict[str, FromModel]:
        return {key: default for key, default in self._defaults.items() if isinstance(default, FromModel)}

    def _with(self, terms: tuple[Term, ...], new: Sequence[Term] = ()) -> Self:
        """A term that comes or goes takes its keys with it, but not those of a term of another kind that stays."""
        staying = {key for term in terms if term not in new for key in keys_of(term)}
        gone = {key for term in (*self.terms, *new) for key in keys_of(term)} - staying
        defaults = {key: value for key, value in self._defaults.items() if key not in gone}
        return replace(self, terms=terms, _defaults=defaults)


def _refuse_clashing_parameters(terms: Iterable[Term]) -> None:
    defaults: dict[str, float] = {}
    for term in terms:
        for key, value in keys_of(term).items():
            if defaults.setdefault(key, value) != value:
                raise refusal(f"two terms are called {term.name}, and give {key} different defaults. Rename one.")


def own_defaults(task: Task) -> dict[str, object]:
    """Returns the keys that the task's robot and terms bring, and those whose defaults it changes."""
    return {
        "env.max_contacts": task.robot.max_contacts,
        "env.max_constraints": task.robot.max_constraints,
        **{key: value for term in task.terms for key, value in keys_of(term).items()},
        **task._defaults,
        **{key: default.placeholder for key, default in task._left_to_the_model().items()},
    }


def fitted_defaults(task: Task, model_file: str | None, keep: Keep = keep_nothing) -> dict[str, object]:
    """Returns the defaults that follow from the robot's model, or from this one in its place."""
    if not (left := task._left_to_the_model()):
        return {}
    robot_model = RobotModel(task.robot, RobotOptions(model_file=model_file), keep)
    return {key: default.value(robot_model) for key, default in left.items()}


def options_model(task: Task) -> type[RobotOptions]:
    return with_defaults(task._command.options, own_defaults(task))


def has_mirror(task: Task) -> bool:
    return bool(task.robot.mirror) and all(term.mirror for term in task.terms if isinstance(term, Observed))


def keys_of(term: Term) -> dict[str, float]:
    own = {f"env.terms.{term.name}.{name}": float(value) for name, value in term.parameters.items()}
    if isinstance(term, Observed):
        return {f"env.observations.{term.name}": float(term.scale)} | own
    if isinstance(term, Event | Command):
        return {f"env.events.{term.name}": True} | own
    if isinstance(term, Termination):
        return {f"env.terminations.{term.name}": True} | own
    return {f"env.rewards.{term.name}": float(term.weight)} | own if isinstance(term, Reward) else own
