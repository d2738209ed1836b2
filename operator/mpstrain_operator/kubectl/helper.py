"""A short-lived pod through which files reach a claim, or leave it."""

import inspect
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mpstrain.contract.resource.pod import RUNS_DIR, PodOptions
from mpstrain.contract.resource.spec import GROUP
from mpstrain.contract.resource.status import Output
from mpstrain_operator.kubectl import remote
from mpstrain_operator.kubectl.client import Kubectl, failure
from mpstrain_operator.objects import Object
from mpstrain_operator.plan import waiting
from mpstrain_operator.plan.pods import Pod
from mpstrain_operator.rendering import render

HELPER_LABEL = f"{GROUP}/helper"
_START_S = 300
_PYTHON = ("python", "-c", inspect.getsource(remote))


@contextmanager
def helper(kubectl: Kubectl, output: Output, writer_near: PodOptions | None = None) -> Iterator[list[str]]:
    """Gives the words that call a function of `remote` there. It only reads, unless `writer_near` is given.

    A first pod decides a new volume's zone, so a writer is placed as the trainer will be.
    """
    if not (output.access and output.claim_name):
        raise failure(f"{output.path} has ephemeral storage, so there is no claim to reach.")
    name, placement = f"mpstrain-helper-{secrets.token_hex(4)}", writer_near or PodOptions()
    job = render(
        "helper",
        name=name,
        labels={HELPER_LABEL: name, "sidecar.istio.io/inject": "false"},
        access=output.access,
        pull_secrets=[{"name": secret} for secret in output.access.image_pull_secrets],
        node_selector=placement.node_selector,
        affinity=_beside_its_user(kubectl, output.claim_name) or placement.affinity,
        command=[*_PYTHON, "idle"],
        runs_dir=RUNS_DIR,
        claim=output.claim_name,
        read_only=writer_near is None,
    )
    try:
        kubectl.create([job])
        yield kubectl.command("exec", "--stdin", "--container=helper", _started(kubectl, name), "--", *_PYTHON)
    finally:
        kubectl.delete("jobs", name, flags=("--cascade=foreground", "--timeout=2m"))


def _beside_its_user(kubectl: Kubectl, claim: str) -> Object | None:
    """Most volumes can be attached to one node at a time."""
    for pod in kubectl.get("pods"):
        claims = [volume.get("persistentVolumeClaim", {}).get("claimName") for volume in pod["spec"].get("volumes", ())]
        if claim in claims and (found := Pod(pod)).node and not found.over:
            term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [found.node]}]}
            return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    return None


def _started(kubectl: Kubectl, name: str) -> str:
    deadline = time.monotonic() + _START_S
    while True:
        pods = [Pod(pod) for pod in kubectl.get("pods", selector=f"{HELPER_LABEL}={name}")]
        if pods and pods[0].status.get("phase") == "Running":
            return pods[0].name
        if not pods and (refusals := _refusals(kubectl, name)):
            raise failure(f"the cluster refused the helper pod: {refusals}")
        if time.monotonic() > deadline:
            cause = waiting.for_trainer(pods[0], ())[0].message if pods else "its Job made no pod"
            raise failure(f"the helper pod did not start in {_START_S} s: {cause}")
        time.sleep(0.3)


def _refusals(kubectl: Kubectl, job: str) -> str:
    about = f"--field-selector=involvedObject.name={job},reason=FailedCreate"
    return kubectl.run("get", "events", about, "--output=jsonpath={.items[*].message}")
