"""Assembles the `mpstrain` command. Subcommands import their work late, so that help and refusals come at once."""

import typer

from mpstrain.api import VERSION
from mpstrain.cli import bench, mps, results, robots, sim2sim, train
from mpstrain.cli.shell import new_app

app = new_app("Train robots off-policy, with proof that CUDA MPS was in effect.")
for command in (train.train, train.probe, results.play, results.export, results.metrics, results.report):
    app.command()(command)
app.command()(sim2sim.sim2sim)
app.command()(robots.check)
app.command()(robots.clip)
app.command(hidden=True)(train.member)
app.add_typer(mps.app, name="mps")
app.add_typer(bench.app, name="bench")


def _show_version(asked: bool) -> None:
    if asked:
        print(VERSION)
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_show_version, help="Print it."),
) -> None:
    pass
