"""Declares the plugin's commands and their flags."""

import json
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from kubectl_mpstrain import delete as deleting
from kubectl_mpstrain import fetch as fetching
from kubectl_mpstrain import locate, variants
from kubectl_mpstrain import resume as retrying
from kubectl_mpstrain import submit as submitting
from kubectl_mpstrain import upload as sources
from kubectl_mpstrain import watch as watching
from kubectl_mpstrain.client import Kubectl
from kubectl_mpstrain.follow import serve_tensorboard as serve_tensorboard
from kubectl_mpstrain.follow import show_logs
from kubectl_mpstrain.resume import set_suspended
from mpstrain.api.documents import read_document
from mpstrain.api.errors import MpstrainError
from mpstrain.api.report import MAX_MEMBERS
from mpstrain.api.spec import SWEEP_LABEL
from mpstrain.cli.shell import Json, new_app, run_app
from mpstrain.config import keys
from mpstrain.config.members import parse_sweeps

log = logging.getLogger("mpstrain.kubectl")

Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="As for kubectl.")]
AsForKubectl = Annotated[str | None, typer.Option(help="As for kubectl.")]
Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...")]
Selector = Annotated[str | None, typer.Option("--selector", "-l", help="A label, as `submit` prints it.")]
MemberName = Annotated[str | None, typer.Option(help="Only this member of a run.")]
Code = Annotated[Path | None, typer.Option(help="Ship this folder, and put it on the trainer's path.")]
Include = Annotated[
    list[Path] | None, typer.Option(help="With --code: ship this hidden file or this link of the folder too.")
]
HelperImage = Annotated[
    str | None,
    typer.Option(envvar="MPSTRAIN_HELPER_IMAGE", help="An image with Python for the pod that reaches a claim."),
]

app = new_app("Submit, follow, steer and fetch CudaMpsTraining runs.")


def chosen(names: list[str] | None, selector: str | None) -> list[str]:
    """Checks that runs were chosen in exactly one way, and returns their names without a `kind/` prefix."""
    if bool(names) == bool(selector):
        raise keys.invalid("give the names of runs, or a label with -l, and not both.")
    return [name.rpartition("/")[2] for name in names or ()]


@app.command()
def submit(
    file: Annotated[str, typer.Option("--file", "--filename", "-f", help="A resource, or - for standard input.")],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Keys, or spec fields.")
    ] = None,
    code: Code = None,
    include: Include = None,
    sweep: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="One run for each combination.")] = None,
    pack: Annotated[
        int | None, typer.Option(min=1, max=MAX_MEMBERS, help="Put this many combinations on one GPU, as members.")
    ] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="NAME[/MEMBER]", help="Start from that run's weights.")
    ] = None,
    whole_state: Annotated[bool, typer.Option("--whole-state", help="With --from: replay and counters too.")] = False,
    as_json: Json = False,
    helper_image: HelperImage = None,
    namespace: Namespace = None,
    context: AsForKubectl = None,
    kubeconfig: AsForKubectl = None,
) -> None:
    """Check a run here, and create it under a fresh name."""
    if whole_state and not source:
        raise keys.invalid("--whole-state has no effect without --from. Give both.")
    document = read_document(file)
    resources = variants.expand(document, keys.parse_assignments(settings or ()), parse_sweeps(sweep or ()), pack)
    namespace = namespace or (document.get("metadata") or {}).get("namespace")
    kubectl = Kubectl(namespace, context, kubeconfig, helper_image)
    earlier_run = sources.find_source(kubectl, source, weights_only=not whole_state) if source else None
    submitting.submit(kubectl, resources, code, include or (), earlier_run)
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
    """Show progress until the runs end. Exits 0 if each succeeded, or its last retry did, and 1 if not."""
    succeeded = watching.watch(Kubectl(namespace, context, kubeconfig), chosen(names, selector), selector)
    raise typer.Exit(0 if succeeded else 1)


@app.command()
def fetch(
    names: Names = None,
    selector: Selector = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="Each run becomes a folder in it.")] = Path("runs"),
    replay: Annotated[bool, typer.Option("--replay", help="The replay too, which resuming needs.")] = False,
    member: MemberName = None,
    helper_image: HelperImage = None,
    namespace: Namespace = None,
    context: AsForKubectl = None,
    kubeconfig: AsForKubectl = None,
) -> None:
    """Copy results off their claims, while a run lasts or after it was deleted."""
    kubectl, failed = Kubectl(namespace, context, kubeconfig, helper_image), False
    runs = locate.with_results(kubectl, chosen(names, selector), selector)
    for found in runs:
        try:
            print(fetching.fetch(kubectl, found, output, member, with_replay=replay), flush=True)
        except MpstrainError as error:
            log.error("%s", error)
            failed |= not found.is_retried_among(runs)
        except OSError as error:
            raise keys.invalid(f"cannot write below {output}: {error.strerror}.") from None
    raise typer.Exit(int(failed))


@app.command()
def logs(
    names: Names = None,
    selector: Selector = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the runs end.")] = False,
    member: MemberName = None,
    helper_image: HelperImage = None,
    namespace: Namespace = None,
    context: AsForKubectl = None,
    kubeconfig: AsForKubectl = None,
) -> None:
    """Print the trainer's log of every attempt, even when the pods are gone."""
    kubectl = Kubectl(namespace, context, kubeconfig, helper_image)
    runs = locate.existing_or_deleted(kubectl, chosen(names, selector), selector)
    raise typer.Exit(0 if show_logs(kubectl, runs, member, follow=follow) else 1)


@app.command()
def tensorboard(
    names: Names = None,
    selector: Selector = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on this machine.")] = 6006,
    helper_image: HelperImage = None,
    namespace: Namespace = None,
    context: AsForKubectl = None,
    kubeconfig: AsForKubectl = None,
) -> None:
    """Show the runs' metrics, live, in a TensorBoard on this machine."""
    kubectl = Kubectl(namespace, context, kubeconfig, helper_image)
    runs = locate.existing_or_deleted(kubectl, chosen(names, selector), selector)
    for run in runs:
        if run.status.job and not run.has_claim:
            log.warning("%s is a probe or ephemeral, so it has no claim to read metrics from.", run.name)
    serve_tensorboard(kubectl, runs, port)


@app.command()
def suspend(
    names: Names = None,
    selector: Selector = None,
    namespace: Namespace = None,
    context: AsForKubectl = None,
    kubeconfig: AsForKubectl = None,
) -> None:
    """Make runs write a checkpoint and free their GPUs."""
    _set_suspended(Kubectl(namespace, context, kubeconfig), names, selector, suspended=True)


@app.command()
def resume(
    names: Names = None,
    selector: Selector = None,
    namespace: Namespace = None,
    context: AsForKubectl = None,
    kubeconfig: AsForKubectl = None,
) -> None:
    """Let suspended runs go on."""
    _set_suspended(Kubectl(namespace, context, kubeconfig), names, selector, suspended=False)


def _set_suspended(kubectl: Kubectl, names: list[str] | None, selector: str | None, *, suspended: bool) -> None:
    runs = [locate.Run.of(resource) for resource in locate.existing(kubectl, chosen(names, selector), selector)]
    changed = set_suspended(kubectl, runs, suspended=suspended)
    for name in changed:
        print(name)
    # Some runs of a sweep may well have ended.
    raise typer.Exit(0 if changed and (selector or len(changed) == len(runs)) else 1)


@app.command()
def retry(
    words: Annotated[list[str] | None, typer.Argument(metavar="[NAME]... [KEY=VALUE]...")] = None,
    selector: Selector = None,
    code: Code = None,
    include: Include = None,
    helper_image: HelperImage = None,
    namespace: Namespace = None,
    context: AsForKubectl = None,
    kubeconfig: AsForKubectl = None,
) -> None:
    """Go on from a failed or finished run's whole state, in a new run.

    A finished run needs more iterations, as in iterations=20000. With -l and no settings, only failed runs are retried.
    """
    kubectl = Kubectl(namespace, context, kubeconfig, helper_image)
    names = chosen([word for word in words or () if "=" not in word], selector)
    settings = keys.parse_assignments([word for word in words or () if "=" in word])
    resources = locate.existing(kubectl, names, selector)
    if selector:
        resources = retrying.worth_retrying(resources, finished_too=bool(settings))
    successors = [retrying.successor(resource, settings) for resource in resources]
    submitting.submit(kubectl, successors, code, include or (), None)
    print("\n".join(resource["metadata"]["name"] for resource in successors))


@app.command()
def delete(
    names: Names = None,
    selector: Selector = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    helper_image: HelperImage = None,
    namespace: Namespace = None,
    context: AsForKubectl = None,
    kubeconfig: AsForKubectl = None,
) -> None:
    """Delete runs with their results, after saying what that destroys. Other runs' results stay, a retry's too."""
    kubectl = Kubectl(namespace, context, kubeconfig, helper_image)
    runs = locate.existing_or_deleted(kubectl, chosen(names, selector), selector)
    print("This destroys:", *deleting.describe(kubectl, runs), sep="\n  ", flush=True)
    if not (yes or (sys.stdin.isatty() and typer.confirm("Go on?"))):
        raise keys.invalid("nothing was deleted. To go on, add --yes.")
    deleting.delete(kubectl, runs)


def main() -> None:
    def exit_on_signal(number: int, _: object) -> None:
        # As an exception, so that the helper pod and any half-written folder are removed on the way out.
        sys.exit(128 + number)

    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), exit_on_signal)
    run_app(app)
