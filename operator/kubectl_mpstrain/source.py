"""Implements `submit --from`, which gives each new run its own copy of an earlier run's newest checkpoint.

The copy passes through this machine. Most claims attach to one node at a time, and a local disk to one node only, so
the runs of a sweep could not all mount the earlier run's claim.
"""

import hashlib
import logging
import subprocess
import tarfile
from typing import IO, NamedTuple

from kubectl_mpstrain.client import Kubectl, Object, failure
from kubectl_mpstrain.helper import helper
from kubectl_mpstrain.locate import Run, with_results
from kubectl_mpstrain.remote import END_MARK
from kubectl_mpstrain.upload import Archive
from mpstrain.contract.config.keys import invalid
from mpstrain.contract.resource.pod import RUNS_DIR
from mpstrain.contract.resource.spec import GROUP

log = logging.getLogger("mpstrain.kubectl")

SOURCE_ANNOTATION = f"{GROUP}/from"


class Source(NamedTuple):
    run: Run
    weights_only: bool


def find(kubectl: Kubectl, name: str, *, weights_only: bool) -> Source:
    """Finds the results of the run with this name, which may have been deleted."""
    runs = with_results(kubectl, [name], None)
    if len(runs) > 1:
        raise invalid(f"several deleted runs were called {name}. Give one of {', '.join(run.name for run in runs)}.")
    if not runs[0].is_deleted and not runs[0].output.last_checkpoint:
        raise invalid(f"{name} has written no checkpoint yet. Wait for one, or suspend it, which writes one.")
    return Source(runs[0], weights_only)


def start_from(kubectl: Kubectl, source: Source, resources: list[Object], scratch: IO[bytes]) -> Archive | None:
    """Sets each resource's `spec.initFrom`, and returns the archive that their claims need, if they need one."""
    earlier = source.run.output
    storages = [resource["spec"].get("storage", {}) for resource in resources]
    # An ephemeral run has no claim for a copy, and a run on the earlier run's own claim needs none.
    in_place = any(storage.get("ephemeral") for storage in storages) or all(
        storage.get("claimName") == earlier.claim_name for storage in storages
    )
    archive = None if in_place else _download(kubectl, source, scratch)
    place = {"path": archive.path} if archive else {"claimName": earlier.claim_name, "path": earlier.path}
    for resource in resources:
        resource["spec"]["initFrom"] = place | {"weightsOnly": source.weights_only}
        resource["metadata"]["annotations"][SOURCE_ANNOTATION] = earlier.path
    return archive


def _download(kubectl: Kubectl, source: Source, file: IO[bytes]) -> Archive:
    path = source.run.output.path
    with helper(kubectl, source.run) as call:
        command = [*call, "send_checkpoint", f"{RUNS_DIR}/{path}", "" if source.weights_only else "yes"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.PIPE, text=True)
    if done.returncode or not _is_complete(file):
        raise failure(f"no checkpoint of {path} was read: {done.stderr or 'it was cut short'}")
    file.seek(0)
    sha256 = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    log.info("checkpoint of %s: %.1f MB", path, file.tell() / 1e6)
    return Archive(file, "init", sha256)


def _is_complete(file: IO[bytes]) -> bool:
    file.seek(0)
    try:
        with tarfile.open(fileobj=file) as archive:
            return END_MARK in archive.getnames()
    except tarfile.TarError:
        return False
