"""Describes the members of a pack, which are whole runs that share one device, and the sweeps that they come from."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

from mpstrain.api.errors import InputError
from mpstrain.api.report import MEMBER_NAME_LENGTH, MemberName, Record
from mpstrain.config import keys
from mpstrain.config.request import Request

MAX_RUNS = 256


class MemberRequest(Record):
    """Holds one member's whole request, as it is passed to `mpstrain train --member` and stored with the pack."""

    name: MemberName
    task: str
    algorithm: str | None = None
    simulator: str | None = None
    overrides: dict[str, str] = {}  # noqa: RUF012

    @classmethod
    def of(cls, name: str, request: Request) -> Self:
        texts = {key: keys.as_text(value) for key, value in request.overrides.items()}
        return cls(
            name=name, task=request.task, algorithm=request.algorithm, simulator=request.simulator, overrides=texts
        )

    def request(self) -> Request:
        return Request(self.task, self.algorithm, self.simulator, self.overrides)

    def argument(self) -> str:
        return f"--member={self.model_dump_json(exclude_none=True)}"


@contextmanager
def about_member(name: str) -> Iterator[None]:
    """Makes the block's InputError say which member it is about. A run that has no members has the name ""."""
    try:
        yield
    except InputError as error:
        raise InputError(error.reason, f"member {name}: {error.message}" if name else error.message) from None


def parse_sweeps(arguments: Sequence[str]) -> list[dict[str, object]]:
    """Returns every combination of the swept values. A comma inside brackets or quotes belongs to its value."""
    axes = {key: _split(str(text)) for key, text in keys.parse_assignments(arguments).items()}
    for key, values in axes.items():
        if "" in values or len(set(values)) < len(values):
            raise keys.invalid(f"--sweep {key} has an empty or repeated value. Write it as {key}=a,b.")
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise keys.invalid(f"the sweep has {count} combinations, over the limit of {MAX_RUNS}. Split it.")
    return [dict(zip(axes, combination, strict=True)) for combination in itertools.product(*axes.values())]


def _split(text: str) -> list[str]:
    values, depth = [""], 0
    for part in re.findall(r'"(?:[^"\\]|\\.)*"|.', text, re.DOTALL):
        depth += (part == "[") - (part == "]")
        if part == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += part
    return values


def member_names(combinations: Sequence[Mapping[str, object]]) -> list[str]:
    """Names each combination, as in seed-1. A sweep that is run again with more values keeps its earlier names."""
    names = [_readable_name(values) for values in combinations]
    return [
        name if 0 < len(name) <= MEMBER_NAME_LENGTH and names.count(name) == 1 else _hashed_name(name, values)
        for name, values in zip(names, combinations, strict=True)
    ]


def _readable_name(values: Mapping[str, object]) -> str:
    with_keys = _plain("-".join(f"{key.rpartition('.')[2]}-{value}" for key, value in values.items()))
    return with_keys if len(with_keys) <= MEMBER_NAME_LENGTH else _plain("-".join(map(str, values.values())))


def _hashed_name(name: str, values: Mapping[str, object]) -> str:
    digest = hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]
    return _plain(f"{name[: MEMBER_NAME_LENGTH - 9]}-{digest}")


def _plain(text: str) -> str:
    return re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
