"""Declares the plugin's commands and their flags. The work of each is done in the module of its name."""

import json
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from kubectl_mpstrain import fetch as fetching
from kubectl_mpstrain import source as sources
from kubectl_mpstrain import submit as submitting
from kubectl_mpstrain import variants
from kubectl_mpstrain import watch as watching
from kubectl_mpstrain.client import Kubectl
from kubectl_mpstrain.locate import locate
from mpstrain.cli.shell import Json, new_app, run_app
from mpstrain.contract.config import keys
from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.resource.documents import read_document
from mpstrain.contract.resource.spec import SWEEP_LABEL

log = logging.getLogger("mpstrain.kubectl")
app = new_app("Submit, watch and fetch CudaMpsTraining runs.")

Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="As for kubectl.")]
AsForKubectl = Annotated[str | None, typer.Option(help="As for kubectl.")]
Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...")]
Selector = Annotated[str | None, typer.Option("--selector", "-l", help="A label, as `submit` prints it.")]


@app.command()
def submit(
    file: Annotated[str, typer.Option("--file", "--filename", "-f", help="A resource, or - for standard input.")],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys, or spec fields.")
    ] = None,
    code: Annotated[Path | None, typer.Option(help="Ship this folder, and put it on the trainer's path.")] = None,
    sweep: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="One run for each combination.")] = None,
    source: Annotated[str | None, typer.Option("--from", metavar="NAME", help="Start from that run's weights.")] = None,
    whole_state: Annotated[bool, typer.Option("--whole-state", help="With --from: replay and counters too.")] = False,
    as_json: Json = False,
    namespace: Namespace = None,
    context: AsForKubectl = None,
    kubeconfig: AsForKubectl = None,
) -> None:
    """Check a run here, and create it under a fresh name."""
    if whole_state and not source:
        raise keys.invalid("--whole-state has no effect without --from. Give both.")
    document = read_document(file)
    resources = variants.expand(document, keys.parse_assignments(settings or ()), variants.parse_sweeps(sweep or ()))
    namespace = namespace or (document.get("metadata") or {}).get("namespace")
    kubectl = Kubectl(namespace, context, kubeconfig)
    earlier_run = sources.find(kubectl, source, weights_only=not whole_state) if source else None
    submitting.submit(kubectl, resources, code, earlier_run)
    names = [resource["metadata"]["name"] for resource in resources]
    label = f"{SWEEP_LABEL}={resources[0]['metadata']['labels'][SWEEP_LABEL]}"
    print(json.dumps({"names": names, "selector": label}) if as_json else "\n".join(names))
    log.info("follow with: kubectl mpstrain watch -l %s%s", label, f" -n {namespace}" if namespace else "")


@app.command()
def watch(
    names: Names = None,
    selector: Selector = None,
    namespace: Namespace = None,
    context: AsForKubectl = None,
    kubeconfig: AsForKubectl = None,
) -> None:
    """Show progress until the runs end. Exits 0 if all succeeded, and 1 if not."""
    succeeded = watching.watch(Kubectl(namespace, context, kubeconfig), _chosen(names, selector), selector)
    raise typer.Exit(0 if succeeded else 1)


@app.command()
def fetch(
    names: Names = None,
    selector: Selector = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="Each run becomes a folder in it.")] = Path("runs"),
    replay: Annotated[bool, typer.Option("--replay", help="The replay too, which resuming needs.")] = False,
    namespace: Namespace = None,
    context: AsForKubectl = None,
    kubeconfig: AsForKubectl = None,
) -> None:
    """Copy results off their claims, while a run lasts or after it was deleted."""
    kubectl, failed = Kubectl(namespace, context, kubeconfig), False
    for found in locate(kubectl, _chosen(names, selector), selector):
        try:
            print(fetching.fetch(kubectl, found, output, with_replay=replay), flush=True)
        except MpstrainError as error:
            log.error("%s", error)
            failed = True
        except OSError as error:
            raise keys.invalid(f"cannot write below {output}: {error.strerror}.") from None
    raise typer.Exit(int(failed))


def _chosen(names: list[str] | None, selector: str | None) -> list[str]:
    """Checks that runs were chosen in exactly one way, and returns their names without a `kind/` prefix."""
    if bool(names) == bool(selector):
        raise keys.invalid("give the names of runs, or a label with -l, and not both.")
    return [name.rpartition("/")[2] for name in names or ()]


def main() -> None:
    def exit_on_signal(number: int, _: object) -> None:
        # As an exception, so that the helper pod and any half-written folder are removed on the way out.
        sys.exit(128 + number)

    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), exit_on_signal)
    run_app(app)
