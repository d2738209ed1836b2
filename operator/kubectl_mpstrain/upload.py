"""Puts files on a run's claim, while an annotation holds the run's Job back.

`submit --from` gives each new run its own copy of an earlier run's newest checkpoint, which passes through this
machine. Most claims attach to one node at a time, and a local disk to one node only, so the runs of a sweep could not
all mount the earlier run's claim.
"""

import hashlib
import json
import logging
import subprocess
import tarfile
import time
from collections.abc import Callable
from typing import IO, NamedTuple

from kubectl_mpstrain.client import TRAININGS, Kubectl, Object, failure
from kubectl_mpstrain.helper import helper
from kubectl_mpstrain.locate import Run, with_results
from kubectl_mpstrain.remote import END_MARK
from mpstrain.api.pod import RUNS_DIR
from mpstrain.api.spec import SOURCE_ANNOTATION
from mpstrain.api.status import Status
from mpstrain.config.keys import invalid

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
        with helper(kubectl, Run.of(resource)._replace(status=status), status.upload_placements or ()) as call:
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


def _send(call: list[str], archive: Archive) -> None:
    size = archive.file.seek(0, 2)
    archive.file.seek(0)
    command = [*call, "receive", f"{RUNS_DIR}/{archive.path}", str(size), archive.sha256]
    done = subprocess.run(command, stdin=archive.file, capture_output=True, text=True)
    if done.returncode:
        raise failure(f"the upload failed: {done.stderr}")


class Source(NamedTuple):
    run: Run
    member: str | None
    weights_only: bool


def find_source(kubectl: Kubectl, given: str, *, weights_only: bool) -> Source:
    """Finds the results of NAME or NAME/MEMBER. The run may have been deleted."""
    name, _, member = given.partition("/")
    runs = with_results(kubectl, [name], None)
    if len(runs) > 1:
        raise invalid(f"several deleted runs were called {name}. Give one of {', '.join(run.name for run in runs)}.")
    (run,) = runs
    run.check_member(member)
    if not run.is_deleted and not (member in run.status.checkpoints if member else run.status.checkpoints):
        raise invalid(f"{given} has written no checkpoint yet. Wait for one, or suspend it, which writes one.")
    return Source(run, member or None, weights_only)


def start_from(
    kubectl: Kubectl, source: Source, resources: list[Object], new_file: Callable[[], IO[bytes]]
) -> list[Archive]:
    """Sets each resource's `initFrom`, or each of its members', and returns the archives that their claims need."""
    claim = source.run.output.claim_name
    storages = [resource["spec"].get("storage", {}) for resource in resources]
    # An ephemeral run has no claim for a copy, and a run on the earlier run's own claim needs none.
    is_ephemeral = any(storage.get("ephemeral") for storage in storages)
    in_place = is_ephemeral or all(storage.get("claimName") == claim for storage in storages)
    archives: dict[str, Archive] = {}
    for resource in resources:
        resource["metadata"]["annotations"][SOURCE_ANNOTATION] = source.run.path_of(source.member)
        for member in resource["spec"].get("members", ()):
            member.pop("initFrom", None)
        for path, part in _takers(source, resource["spec"], is_ephemeral=is_ephemeral):
            if not in_place and path not in archives:
                archives[path] = _download(kubectl, source, path, new_file())
            place = {"path": path if in_place else archives[path].path, "weightsOnly": source.weights_only}
            part["initFrom"] = place | ({"claimName": claim} if in_place and part is resource["spec"] else {})
    return list(archives.values())


def _takers(source: Source, spec: Object, *, is_ephemeral: bool) -> list[tuple[str, Object]]:
    """Pairs each place to start from with the spec or the member that starts there."""
    run, members = source.run, spec.get("members", ())
    if source.member or not run.status.members:
        return [(run.path_of(source.member), spec)]
    saved = run.status.checkpoints
    if is_ephemeral or not members or any(member["name"] not in saved for member in members):
        raise invalid(
            f"{run.name} has the members {', '.join(saved)}. Choose one, as in --from {run.name}/{next(iter(saved))}, "
            "or give the new run a claim and members of the same names, which then each take their own."
        )
    spec.pop("initFrom", None)
    return [(run.path_of(member["name"]), member) for member in members]


def _download(kubectl: Kubectl, source: Source, path: str, file: IO[bytes]) -> Archive:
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
