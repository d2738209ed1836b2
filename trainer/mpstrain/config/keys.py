"""Parses dotted `key=value` settings in one way for the command line, files and the cluster."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from mpstrain.api.errors import InputError, Reason

MAX_KEYS = 256
MAX_DEPTH = 16

_NULLS = ("null", "none", "~")
# kubectl reads YAML 1.1, where these words are booleans.
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_KEY = re.compile(r"[A-Za-z_][\w-]*(\.[\w-]+)*", re.ASCII)
# Other libraries, and papers, call our keys by these names.
_OTHER_NAMES = {
    "learning_rate": (
        "lr",
        "actor_lr",
        "critic_lr",
        "policy_lr",
        "q_lr",
        "actor_learning_rate",
        "critic_learning_rate",
    ),
    "actor_every": ("policy_frequency", "policy_freq", "policy_delay"),
    "updates_per_step": ("gradient_steps", "num_updates", "utd", "utd_ratio"),
    "replay_buffer_n": ("buffer_size", "replay_size", "replay_buffer_size"),
    "max_iterations": ("iterations", "total_timesteps", "num_learning_iterations"),
    "num_envs": ("n_envs", "num_worlds"),
    "gamma": ("discount",),
    "log_dir": ("logdir", "output_dir"),
}
_SIMILAR = 0.75

Model = TypeVar("Model", bound=BaseModel)
Value = TypeVar("Value")


class Settings(BaseModel):
    """Each group of keys derives from this model, which is frozen and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


def invalid(message: str) -> InputError:
    return InputError(Reason.INVALID_CONFIG, message)


def parse_assignments(arguments: Iterable[str]) -> dict[str, object]:
    """Parses the command line's `key=value` words. Values stay text until the key's type is known."""
    pairs = []
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise invalid(f"{argument!r} is not a setting. Write key=value, as in algo.seed=1.")
        pairs.append((key, text))
    return _unique(pairs)


def flatten(tree: Mapping[str, object]) -> dict[str, object]:
    """Turns a mapping that may be nested into dotted keys: `{algo: {seed: 1}}` means `algo.seed: 1`."""
    return _unique(_leaves(tree, "", 0))


def as_text(value: object) -> str:
    """Returns the command-line text that means `value`."""
    return value if isinstance(value, str) else json.dumps(value)


def parse_value(text: str) -> object:
    """Returns what a person means by `text`: null, a boolean, a number, a list, or else the text itself."""
    word = text.strip()
    if word.lower() in _NULLS:
        return None
    if word.lower() in _TRUTH:
        return _TRUTH[word.lower()]
    if len(word) < 400 and _NUMBER.fullmatch(word):
        return float(word) if any(mark in word for mark in ".eE") else int(word)
    if word.startswith(("[", '"')):
        try:
            return json.loads(word)
        except (ValueError, RecursionError):
            if word.endswith("]") and word.count("[") == 1:
                return [parse_value(item.strip()) for item in word[1:-1].split(",")]
    return text


def keyword_arguments(given: Mapping[str, object], texts: Collection[str] = ()) -> dict[str, Any]:
    """Nests the keys of a user's task: `env.a.b=1` becomes `a={"b": 1}`. The keys in `texts` stay as typed."""
    parsed = {
        key: parse_value(value) if isinstance(value, str) and key not in texts else value
        for key, value in sorted(given.items())
    }
    return nested(parsed, "env.")


def nested(values: Mapping[str, object], prefix: str) -> dict[str, Any]:
    """Turns dotted keys, without their `prefix`, into nested mappings. A group's own key must come before its parts."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *groups, name = key.removeprefix(prefix).split(".")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
            if not isinstance(node, dict):
                raise invalid(f"{key} lies inside {group}, which is given a value too. Keep one.")
        node[name] = value
    return tree


def defaults_beneath(
    given: Collection[str], defaults: Mapping[str, object], recorded: Mapping[str, object]
) -> dict[str, object]:
    """Returns a task's defaults as a run has recorded them, without those that the given keys replace.

    A recorded key that the task no longer has is dropped.
    """
    return {
        key: recorded.get(key, default)
        for key, default in defaults.items()
        if not any(name == key or name.startswith(f"{key}.") for name in given)
    }


def known_keys(model: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Returns each dotted key of `model`, with its field."""
    keys = {}
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys.update(known_keys(field.annotation, f"{prefix}{name}."))
        else:
            keys[prefix + name] = field
    return keys


def defaults_of(model: type[BaseModel], group: str) -> dict[str, object]:
    """Returns the default of each of the model's keys, as a run records it."""
    return values_of(model(), f"{group}.")


def values_of(settings: BaseModel, prefix: str = "") -> dict[str, object]:
    """Returns the value of each of its dotted keys, as a run records it."""
    return dict(_leaves(settings.model_dump(mode="json"), prefix, 0))


def under(group: str, values: Mapping[str, Value]) -> dict[str, Value]:
    """Returns those of the dotted keys that lie in the group."""
    return {key: value for key, value in values.items() if key.startswith(f"{group}.")}


def build(model: type[Model], values: Mapping[str, object], prefix: str = "") -> Model:
    """Builds `model` from dotted `values`, whose keys all start with `prefix`. One error names every bad key."""
    fields = known_keys(model, prefix)
    problems, read = [], {}
    for key, value in values.items():
        if key not in fields:
            problems.append(unknown_key(key, fields))
            continue
        annotation = fields[key].annotation
        value = _read(value, annotation)
        if _has_misplaced_boolean(value, annotation):
            problems.append(f"{key} cannot be {as_text(value)}: it takes no true or false.")
            continue
        read[key] = value
    try:
        built = model.model_validate(nested(read, prefix))
    except ValidationError as error:
        raise invalid(" ".join(problems + describe(error, prefix))) from None
    if problems:
        raise invalid(" ".join(problems))
    return built


def unknown_key(key: str, known: Iterable[str]) -> str:
    names = list(known)
    if not names:
        return f"unknown key {key}: this task has no keys of its own."
    if meant := _meant(key, names):
        return f"unknown key {key}. Did you mean {meant}?"
    group = "".join(key.rpartition(".")[:2])
    beside = [name.removeprefix(group) for name in names if name.startswith(group)]
    choices = dict.fromkeys(name.partition(".")[0] for name in beside or names)
    where = f"Under {group.rstrip('.')} there are" if group and beside else "There are"
    return f"unknown key {key}. {where} {', '.join(choices)}."


def describe(error: ValidationError, prefix: str = "") -> list[str]:
    """Returns one plain sentence for each of pydantic's errors."""
    sentences = []
    for item in error.errors():
        key = (prefix + ".".join(map(str, item["loc"]))).rstrip(".")
        complaint = item["msg"].removeprefix("Value error, ").rstrip(".")
        if item["type"] == "missing":
            sentences.append(f"{key} is required.")
        elif isinstance(item["input"], dict):
            sentences.append(f"{key}: {complaint}." if key else f"{complaint}.")
        else:
            complaint = re.sub(r"^(Input|String|List|Tuple) should", "it should", complaint)
            sentences.append(f"{key} cannot be {item['input']!r:.80}: {complaint}.")
    return sentences


def _meant(key: str, names: list[str]) -> str | None:
    """Only the last part of a key is compared. Whole keys look alike merely by sharing their group."""
    last = key.rpartition(".")[2].lower()
    lasts = [name.rpartition(".")[2] for name in names]
    candidates = [ours for ours, others in _OTHER_NAMES.items() if last in others and last not in lasts]
    for candidate in (*candidates, *difflib.get_close_matches(last, lasts, n=1, cutoff=_SIMILAR)):
        if found := [name for name, own in zip(names, lasts, strict=True) if own == candidate]:
            return difflib.get_close_matches(key, found, n=1, cutoff=0)[0]
    return None


def _leaves(tree: Mapping[str, object], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    if depth > MAX_DEPTH:
        raise invalid(f"{prefix[:60]} nests deeper than the limit of {MAX_DEPTH} levels.")
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value


def _unique(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in pairs:
        if not _KEY.fullmatch(key):
            raise invalid(f"{key!r:.80} is not a key. Keys are dotted names, as in algo.seed.")
        if key in values:
            raise invalid(f"{key} is set twice. Keep one.")
        if len(values) == MAX_KEYS:
            raise invalid(f"more than {MAX_KEYS} keys are set, which is the limit.")
        values[key] = value
    return values


def _types(annotation: object) -> list[Any]:
    """Returns `annotation` and every type inside it."""
    inner = () if get_origin(annotation) is Literal else get_args(annotation)
    return [annotation, *(found for argument in inner for found in _types(argument))]


def _read(value: object, annotation: object) -> object:
    types = _types(annotation)
    if isinstance(value, str):
        for choices in (get_args(kind) for kind in types if get_origin(kind) is Literal):
            for choice in choices:
                if isinstance(choice, str) and choice.lower() == value.strip().lower():
                    return choice
    takes_lists = any(get_origin(kind) in (list, tuple) for kind in types)
    if str in types and takes_lists and isinstance(value, str) and (names := _names(value)):
        return names
    if (str in types or Path in types) and not isinstance(value, list):
        # A folder called 007 or `no` is a name, and stays as it was typed.
        if isinstance(value, str):
            return None if type(None) in types and value.lower() == "null" else value
        return as_text(value) if type(value) in (int, float) else value
    if isinstance(value, list):
        return value if str in types else [_read(item, annotation) for item in value]
    return parse_value(value) if isinstance(value, str) else value


def _names(text: str) -> list[str] | None:
    """Reads `[a, b]` or `["a", "b"]` as a list of names, which stay as they were typed."""
    word = text.strip()
    if not (word.startswith("[") and word.endswith("]")):
        return None
    quoted = parse_value(word) if '"' in word else None
    return quoted if isinstance(quoted, list) else [name.strip() for name in word[1:-1].split(",")]


def _has_misplaced_boolean(value: object, annotation: object) -> bool:
    """Finds a boolean given to a key that takes none, because pydantic would take true for 1."""
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, bool) for item in items) and not {bool, Any, object} & {
        kind for kind in _types(annotation) if isinstance(kind, type)
    }
