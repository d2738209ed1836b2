"""Creates the resources, and uploads the user's own code to their claims.

A submission that fails or is interrupted is withdrawn, so that it leaves nothing on the cluster.
"""

import contextlib
import logging
import subprocess
import tempfile
import time
from pathlib import Path
from typing import IO

from kubectl_mpstrain.client import TRAININGS, Kubectl, Object, failure
from kubectl_mpstrain.helper import helper
from kubectl_mpstrain.locate import locate
from kubectl_mpstrain.own_task import check_own_task
from mpstrain.contract.config.keys import invalid
from mpstrain.contract.resource.pod import RUNS_DIR
from mpstrain.contract.resource.spec import AWAITING_CODE, RUN_LABEL, parse_resource
from mpstrain.contract.resource.status import Output, Status

log = logging.getLogger("mpstrain.kubectl")

_CLAIM_TIMEOUT_S = 60


def source_of(kubectl: Kubectl, name: str, *, weights_only: bool) -> Object:
    """Returns the `spec.initFrom` that starts from the run with this name."""
    outputs = locate(kubectl, [name], None)
    if len(outputs) > 1:
        raise invalid(f"several deleted runs were called {name}. Give one of {', '.join(o.path for o in outputs)}.")
    if kubectl.get(TRAININGS, name) and not outputs[0].last_checkpoint:
        raise invalid(f"{name} has written no checkpoint yet. Wait for one, or suspend it, which writes one.")
    return {"claimName": outputs[0].claim_name, "path": outputs[0].path, "weightsOnly": weights_only}


def submit(kubectl: Kubectl, resources: list[Object], folder: Path | None) -> None:
    """Creates the resources. With a `folder` of code, an annotation holds their Jobs back until it is uploaded."""
    names = [resource["metadata"]["name"] for resource in resources]
    with tempfile.TemporaryFile() as archive, contextlib.ExitStack() as undo:
        if folder:
            # This needs pathspec, which is optional.
            from kubectl_mpstrain import code

            files = code.shipped(folder)
            check_own_task(resources, code.import_root(folder), files)
            sha256 = code.pack(files, archive)
            log.info("code: %d files, %.1f MB, SHA-256 %s", len(files), archive.tell() / 1e6, sha256)
            for resource in resources:
                resource["spec"]["code"] = {"sha256": sha256}
                resource["metadata"]["annotations"][AWAITING_CODE] = "true"
        elif "code" in resources[0]["spec"] and "claimName" not in resources[0]["spec"].get("storage", {}):
            raise invalid("spec.code names code on another run's claim. Ship it again with --code.")
        kubectl.create(resources, "--dry-run=server")
        undo.callback(_withdraw, kubectl, names)
        kubectl.create(resources)
        if folder:
            # Runs that share a claim share one upload.
            uploads = {}
            for resource in resources:
                output = _wait_for_claim(kubectl, resource)
                uploads[output.claim_name] = output, resource
            for output, resource in uploads.values():
                _upload(kubectl, output, resource, archive)
            kubectl.run("annotate", TRAININGS, *names, f"{AWAITING_CODE}-")
        undo.pop_all()


def _wait_for_claim(kubectl: Kubectl, resource: Object) -> Output:
    """Returns the resource's `status.output` once the operator has made its claim."""
    name, deadline = resource["metadata"]["name"], time.monotonic() + _CLAIM_TIMEOUT_S
    while True:
        status = Status.model_validate(next(iter(kubectl.get(TRAININGS, name)), {}).get("status", {}))
        if status.output and status.output.claim_name and kubectl.get("pvc", status.output.claim_name):
            return status.output
        if status.final or time.monotonic() > deadline:
            cause = f"{status.reason}: {status.message}" if status.phase else "Does the operator watch this namespace?"
            raise failure(f"{name} got no claim for its code. {cause}")
        time.sleep(0.3)


def _upload(kubectl: Kubectl, output: Output, resource: Object, archive: IO[bytes]) -> None:
    log.info("uploading to claim %s", output.claim_name)
    sha256, size = resource["spec"]["code"]["sha256"], archive.seek(0, 2)
    with helper(kubectl, output, parse_resource(resource).spec.pod) as call:
        archive.seek(0)
        command = [*call, "receive", f"{RUNS_DIR}/code/{sha256}", str(size), sha256]
        done = subprocess.run(command, stdin=archive, capture_output=True, text=True)
    if done.returncode:
        raise failure(f"the upload failed: {done.stderr}")


def _withdraw(kubectl: Kubectl, names: list[str]) -> None:
    """Deletes the resources and their claims. The names are fresh, so those claims hold no results."""
    kubectl.delete(TRAININGS, *names)
    claims = kubectl.get("pvc", selector=f"{RUN_LABEL} in ({','.join(names)})")
    kubectl.delete("pvc", *(claim["metadata"]["name"] for claim in claims))
    log.info("nothing was submitted")
