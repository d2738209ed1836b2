"""Defines the `mpstrain bench` commands, which measure this machine."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from mpstrain.cli.shell import Json, new_app, show
from mpstrain.cli.train import Settings
from mpstrain.config import keys
from mpstrain.config.request import Request

app = new_app("Measure this machine.")


@app.command("sharing")
def compare_sharing(
    settings: Settings = None,
    workload: Annotated[
        Literal["walking", "tracking"] | None,
        typer.Option(help="A workload behind UniLab's published figures. Unset, with no --task: tracking."),
    ] = None,
    task: Annotated[str | None, typer.Option(help="As for train: time this task's recipe instead.")] = None,
    algo: Annotated[str | None, typer.Option(help="As for train.")] = None,
    sim: Annotated[str | None, typer.Option(help="As for train.")] = None,
    gpu: Annotated[str | None, typer.Option(help="A UUID, or an index in `nvidia-smi -L`.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs in each arm.")] = 2,
    iterations: Annotated[int, typer.Option(min=1, help="Iterations in a run.")] = 300,
    last: Annotated[int, typer.Option(min=1, help="The means are over this many.")] = 100,
    members: Annotated[
        str | None, typer.Option(metavar="1,2,4", help="Time packs of these sizes, after --iterations to warm up.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0.1, help="With --members: time each pack for this long.")] = 20,
    threshold: Annotated[float | None, typer.Option(help="Exit 1 unless MPS gains this many percent.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSON file.")] = Path("bench-sharing.json"),
) -> None:
    """Compare training speed with and without MPS."""
    from mpstrain.cli.bench import members as packs
    from mpstrain.cli.bench import sharing

    given = keys.parse_assignments(settings or ())
    if task and workload:
        raise keys.invalid("--workload names a task too. Keep it or --task.")
    published = sharing.WORKLOADS[workload or "tracking"]
    request = Request(task, algo, sim, given) if task else published.request(algo, sim, given)
    if last > iterations and not members:
        raise keys.invalid(f"--last {last} is more than --iterations {iterations}. Lower it.")
    if not output.parent.is_dir():
        raise keys.invalid(f"--output names the folder {output.parent}, which does not exist.")
    if members:
        runs = packs.measure(request, gpu, packs.parse_counts(members), repeats, iterations, seconds)
        result = packs.compare(runs, threshold)
    else:
        result = sharing.compare(sharing.measure(request, gpu, repeats, iterations, last), threshold)
    output.write_text(json.dumps({"arguments": request.argv(), **result}, indent=2))
    print(packs.table(result) if members else sharing.table(result))
    raise typer.Exit(0 if result["passed"] else 1)


@app.command("replay")
def time_replay(
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N or mps (Apple's Metal).")] = "cpu",
    rows: Annotated[int, typer.Option(min=1, help="Rows in the ring, of 430 floats each.")] = 1_048_576,
    sampled: Annotated[int, typer.Option(min=1, help="Rows gathered in a tick.")] = 32_768,
    new: Annotated[int, typer.Option(min=1, help="Rows added in a tick.")] = 2048,
    ticks: Annotated[int, typer.Option(min=1, help="Ticks to take the median of.")] = 50,
    as_json: Json = False,
) -> None:
    """Time a tick of each replay pipeline and its operations, against a straight copy of the batch."""
    from mpstrain.cli.bench import replay

    show(replay.measure(device, rows, sampled, new, ticks), as_json)
