"""Defines the command that is the gate before hardware."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpstrain.api.errors import ExitCode
from mpstrain.cli.results import Model
from mpstrain.cli.shell import Json, parse_command
from mpstrain.config import keys
from mpstrain.run import layout, records
from mpstrain.run.robustness import Robustness

if TYPE_CHECKING:
    from mpstrain.results.deploy.simulation import Conditions
    from mpstrain.results.deploy.subject import Subject

log = logging.getLogger(__name__)

# These give each figure's heading and format. A table has those that its rows have.
_COLUMNS = {
    "velocity_error": ("error m/s", ".2f"),
    "yaw_rate_error": ("rad/s", ".2f"),
    "body_error": ("body error m", ".3f"),
    "joint_error": ("joint error rad", ".3f"),
    "stepping": ("stepping", ".0%"),
    "slip": ("slip m/s", ".2f"),
    "target_change": ("change rad", ".3f"),
    "jitter": ("jitter", ".1%"),
    "swings_per_s": ("swings/s", ".1f"),
    "clearance": ("clearance m", ".3f"),
    "stray_contact": ("stray", ".0%"),
    "torque_share": ("torque", ".0%"),
    "joint_margin": ("margin rad", ".2f"),
}


def sim2sim(
    run: Annotated[
        Path, typer.Argument(help="A run directory, a folder from `export --for`, or an .onnx file beside its .json.")
    ],
    command: Annotated[
        list[str] | None, typer.Option(metavar="VX,VY,YAW", help="In m/s and rad/s. Unset: 29 of the trained range.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=0.1, max=3600, help="How long each command is measured. Unset: 10.")
    ] = None,
    delay_ms: Annotated[float, typer.Option(min=0, max=1000, help="How late the motors get their targets.")] = 10,
    model: Model = None,
    robustness: Annotated[
        bool, typer.Option("--robustness", help="Count falls under harder conditions. Exit 1 if the gate is missed.")
    ] = False,
    tries: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="For each condition of the gate. Unset: 100.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run an exported policy in plain MuJoCo, as a robot's controller would, and judge it."""
    commands = [parse_command(text) for text in command or ()]
    if tries and not robustness:
        raise keys.invalid("--tries is for --robustness. Give both, or neither.")
    from mpstrain.results.deploy import trials
    from mpstrain.results.deploy.simulation import Conditions
    from mpstrain.results.deploy.subject import opened

    conditions = Conditions(delay_ms=delay_ms)
    with opened(run, model) as subject:
        if (commands or seconds) and (robustness or subject.clips):
            raise keys.invalid(
                "--robustness and a tracking policy choose their own tries. Remove --command and --seconds."
            )
        if robustness:
            # The report is about the trained robot, under the usual conditions.
            keeps = layout.is_run(run) and not model and conditions == Conditions()
            _gate(subject, conditions, tries or 100, run / layout.ROBUSTNESS if keeps else None, as_json)
            return
        found = (
            trials.try_clips(subject, conditions)
            if subject.clips
            else trials.try_commands(subject, commands, seconds or 10, conditions)
        )
    rows = [trial._asdict() for trial in found]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    names = [name for name in _COLUMNS if name in rows[0]]
    print(
        f"{'clip, start':>21}" if subject.clips else f"{'commanded vx, vy, yaw':>21}  {'real vx, vy, yaw':>21}",
        end="  ",
    )
    print(*(_COLUMNS[name][0] for name in names), "misses", sep="  ")
    for row in rows:
        print(_line(row, names))
    _print_limits(rows)
    met = sum(not row["misses"] for row in rows)
    print(f"{met} of {len(rows)} {'tries' if subject.clips else 'commands'} meet the bar.")


def _line(row: Mapping[str, Any], names: Sequence[str]) -> str:
    triples = ["".join(f"{value:z7.2f}" for value in row[name]) for name in ("command", "motion") if row.get(name)]
    first = "  ".join(triples) or f"{row['clip']}, {row['start']}".rjust(21)
    if row["fell_at_s"]:
        return f"{first}  fell after {row['fell_at_s']:.1f} s"
    return "  ".join((first, *_cells(row, names), ", ".join(row["misses"]))).rstrip()


def _cells(row: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    cells = [(row.get(name), *_COLUMNS[name]) for name in names]
    return [("?" if value is None else format(value, form)).rjust(len(heading)) for value, heading, form in cells]


def _print_limits(rows: Sequence[Mapping[str, Any]]) -> None:
    if torques := [(row["torque_share"], row["torque_joint"]) for row in rows if row["torque_joint"]]:
        print("The torque comes nearest its limit in {1}, at {0:.0%}.".format(*max(torques)))
    if margins := [(row["joint_margin"], row["margin_joint"]) for row in rows if row["margin_joint"]]:
        margin, joint = min(margins)
        how = f"at {margin:.2f} rad" if margin > 0 else "which strikes it"
        print(f"The angle comes nearest an end of its range in {joint}, {how}.")


def _gate(subject: "Subject", conditions: "Conditions", tries: int, file: Path | None, as_json: bool) -> None:
    from mpstrain.results.deploy import robustness

    errors = ("body_error", "joint_error") if subject.clips else ("velocity_error", "yaw_rate_error")
    names, rows = [*errors, "torque_share", "joint_margin"], []
    # This takes minutes, so each row is shown as it comes.
    show = log.info if as_json else print
    show("  ".join((f"{'condition':20}", f"{'falls':>10}", *(_COLUMNS[name][0] for name in names), "gate")))
    for row in robustness.rows(subject, conditions, tries):
        rows.append(row)
        verdict = ("FAILED" if row.falls else "passed") if row.is_gate else ""
        cells = _cells(row.model_dump() | row.errors, names)
        show("  ".join((f"{row.label():20}", f"{row.falls} of {row.tries}".rjust(10), *cells, verdict)).rstrip())
    found = Robustness(policy_sha256=subject.facts["policy_sha256"], rows=rows)
    failures = ", ".join(row.label() for row in found.failures())
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        _print_limits([row.model_dump() for row in rows if row.is_gate])
        print(f"The policy fails the gate: it falls with {failures}." if failures else "The policy passes the gate.")
    if file:
        try:
            records.write(found, file)
        except OSError as error:
            log.warning("the report will not show this, because %s cannot be written: %s.", file, error.strerror)
    if failures:
        raise typer.Exit(ExitCode.FAULT)
