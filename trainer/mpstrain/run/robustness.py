"""Describes what `sim2sim --robustness` found, which a run keeps for its report."""

from typing import Literal

from mpstrain.api.report import Record

# Each condition has this name in a table, and its levels have this format.
LABELS = {
    "delay_ms": ("delay", "{:g} ms"),
    "friction": ("friction", "{:g}"),
    "payload": ("payload", "{:.0%}"),
    "strength": ("motor strength", "{:.0%}"),
    "noise": ("sensor noise", "{:g}x"),
    "push": ("pushes", "{:g} m/s"),
}


class Row(Record):
    condition: str
    level: float
    # The gate allows no fall at this level.
    is_gate: bool
    tries: int
    falls: int
    # The rest is of the tries that did not end in a fall. The errors are means, and the others are the worst.
    errors: dict[str, float]
    torque_share: float | None
    torque_joint: str | None
    joint_margin: float | None
    margin_joint: str | None

    def label(self) -> str:
        name, form = LABELS.get(self.condition, (self.condition, "{:g}"))
        return f"{name} {form.format(self.level)}"


class Robustness(Record):
    schema_version: Literal[1] = 1
    policy_sha256: str
    rows: list[Row]

    def failures(self) -> list[Row]:
        return [row for row in self.rows if row.is_gate and row.falls]
