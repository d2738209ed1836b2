"""Sends an archive to a run's claim, while an annotation holds the run's Job back."""

import json
import logging
import subprocess
import time
from typing import IO, NamedTuple

from kubectl_mpstrain.client import TRAININGS, Kubectl, Object, failure
from kubectl_mpstrain.helper import helper
from kubectl_mpstrain.locate import Run
from mpstrain.contract.resource.pod import RUNS_DIR
from mpstrain.contract.resource.status import HelperPlacement, Status

log = logging.getLogger("mpstrain.kubectl")

_CLAIM_TIMEOUT_S = 60


class Archive(NamedTuple):
    """A tar archive, which is unpacked to `<folder>/<sha256>` on a claim."""

    file: IO[bytes]
    folder: str
    sha256: str

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.sha256}"


def upload(kubectl: Kubectl, resources: list[Object], archives: list[Archive]) -> None:
    """Puts on each run's claim the archives that its spec names. Runs that share a claim share one upload."""
    done: set[tuple[str | None, str]] = set()
    for resource in resources:
        status = _wait_for_claim(kubectl, resource)
        assert status.output
        claim, spec = status.output.claim_name, json.dumps(resource["spec"])
        missing = [archive for archive in archives if archive.sha256 in spec and (claim, archive.path) not in done]
        if not missing:
            continue
        done |= {(claim, archive.path) for archive in missing}
        log.info("uploading to claim %s", status.output.claim_name)
        placements = status.upload_placements or [_placement_for_an_older_operator(resource)]
        with helper(kubectl, Run.of(resource)._replace(status=status), placements) as call:
            for archive in missing:
                _send(call, archive)


def _wait_for_claim(kubectl: Kubectl, resource: Object) -> Status:
    """Returns the resource's status once the operator has made its claim."""
    name, deadline = resource["metadata"]["name"], time.monotonic() + _CLAIM_TIMEOUT_S
    while True:
        status = Status.model_validate((kubectl.get_one(TRAININGS, name) or {}).get("status", {}))
        if status.output and status.output.claim_name and kubectl.get("pvc", status.output.claim_name):
            return status
        if status.final or time.monotonic() > deadline:
            cause = f"{status.reason}: {status.message}" if status.phase else "Does the operator watch this namespace?"
            raise failure(f"{name} got no claim for its files. {cause}")
        time.sleep(0.3)


def _placement_for_an_older_operator(resource: Object) -> HelperPlacement:
    """The first release publishes no placement, which leaves only what the spec itself says."""
    gpu_nodes = {"key": "nvidia.com/gpu", "operator": "Exists"}
    pod = resource["spec"].get("pod", {})
    return HelperPlacement(
        node_selector=pod.get("nodeSelector", {}),
        tolerations=[*pod.get("tolerations", ()), gpu_nodes],
        affinity=pod.get("affinity"),
    )


def _send(call: list[str], archive: Archive) -> None:
    size = archive.file.seek(0, 2)
    archive.file.seek(0)
    command = [*call, "receive", f"{RUNS_DIR}/{archive.path}", str(size), archive.sha256]
    done = subprocess.run(command, stdin=archive.file, capture_output=True, text=True)
    if done.returncode:
        raise failure(f"the upload failed: {done.stderr}")
