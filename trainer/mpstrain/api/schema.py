"""The resource's models build on these types. A rule is stated once, in CEL for the API server and in Python."""

import string
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from mpstrain.config import keys

DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
# This matches one part of a path, which may be anything but empty, "." or "..".
PATH_PART = r"(\.?[^/.\x00]|\.\.[^/\x00])[^/\x00]*"

_FACTORS = {
    **{f"{letter}i": Decimal(1024) ** power for power, letter in enumerate("KMGTPE", start=1)},
    **{letter: Decimal(1000) ** power for power, letter in enumerate("num kMGTPE", start=-3) if power},
}


def _as_written(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it takes a whole number, not true or false")
    # kubectl reads 1e3 as a number, and PyYAML as text.
    return keys.parse_value(value) if isinstance(value, str) else value


Whole = BeforeValidator(_as_written)
Name = Annotated[str, Field(max_length=253, pattern=rf"^{DNS_LABEL}(\.{DNS_LABEL})*$")]
RelativePath = Annotated[str, Field(max_length=1024, pattern=rf"^{PATH_PART}(/{PATH_PART})*/?$")]
Quantity = (
    Annotated[int, Field(ge=0, strict=True)]
    | Annotated[
        str,
        Field(max_length=32, pattern=r"^([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$"),
    ]
)


@dataclass(frozen=True)
class Rule:
    cel: str
    holds: Callable[[Any], object]
    message: str


def _emit_rules(schema: dict[str, Any], model: type["Strict"]) -> None:
    if model.rules:
        schema["x-kubernetes-validations"] = [{"rule": r.cel, "message": r.message} for r in model.rules]


class Strict(BaseModel):
    """What a person wrote, in camelCase. An unknown field is a mistake."""

    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel, json_schema_extra=_emit_rules)
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: object) -> object:
        """Treats a null field as unset, as the API server does."""
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _obey_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise ValueError(rule.message)
        return self

    def manifest(self) -> dict[str, Any]:
        """Returns the fields that have a value, under their Kubernetes names."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def parse_quantity(quantity: str | int) -> Decimal:
    """Returns the number for a quantity that a schema or the API server has checked.

    The Kubernetes client's own parser loads that whole client, which the plugin and the trainer do not have.
    """
    text = str(quantity)
    for suffix, factor in _FACTORS.items():
        if text.endswith(suffix):
            return Decimal(text.removesuffix(suffix)) * factor
    return Decimal(text)


def multiplied(quantity: str | int, factor: int) -> str | int:
    """Returns so many times the quantity, in the same unit."""
    if isinstance(quantity, int) or factor == 1:
        return quantity * factor
    number = quantity.rstrip(string.ascii_letters)
    return f"{Decimal(number) * factor:f}{quantity.removeprefix(number)}"
