"""Declares the flags that the plugin's commands share."""

from typing import Annotated

import typer

from mpstrain.contract.config import keys

Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="As for kubectl.")]
AsForKubectl = Annotated[str | None, typer.Option(help="As for kubectl.")]
Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...")]
Selector = Annotated[str | None, typer.Option("--selector", "-l", help="A label, as `submit` prints it.")]
MemberName = Annotated[str | None, typer.Option(help="Only this member of a run.")]
HelperImage = Annotated[
    str | None,
    typer.Option(envvar="MPSTRAIN_HELPER_IMAGE", help="An image with Python for the pod that reaches a claim."),
]


def chosen(names: list[str] | None, selector: str | None) -> list[str]:
    """Checks that runs were chosen in exactly one way, and returns their names without a `kind/` prefix."""
    if bool(names) == bool(selector):
        raise keys.invalid("give the names of runs, or a label with -l, and not both.")
    return [name.rpartition("/")[2] for name in names or ()]
