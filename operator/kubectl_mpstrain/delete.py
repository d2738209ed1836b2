"""Deletes runs with their results, and never another run's.

A retry shares the claim of the run that it goes on from, and so may any run that names that claim. A claim therefore
goes only if the operator made it, no resource that is left needs it, and it is seen to hold nothing else.
"""

import json
import logging
import subprocess
from collections.abc import Iterator

from kubectl_mpstrain.client import TRAININGS, Kubectl, Object, failure
from kubectl_mpstrain.helper import helper
from kubectl_mpstrain.locate import Run
from mpstrain.api.pod import RUNS_DIR
from mpstrain.api.spec import OUTPUT_ANNOTATION, RUN_LABEL
from mpstrain.api.status import HelperPlacement
from mpstrain.config.keys import invalid

log = logging.getLogger("mpstrain.kubectl")


def describe(kubectl: Kubectl, runs: list[Run]) -> list[str]:
    """Says what `delete` would destroy. Raises InputError if another run still has to start from it."""
    others, lines = _others(kubectl, runs), []
    for run in runs:
        parts = [] if run.is_deleted else [f"the run {run.name} ({run.status.phase or 'New'})"]
        if run.has_claim:
            run.check_directory()
            if waiting := [other["metadata"]["name"] for other in others if _has_yet_to_read(other, run)]:
                raise invalid(
                    f"{waiting[0]} starts from the results of {run.name}, and has no checkpoint of its own yet. "
                    "Wait for one, or delete both."
                )
            parts.append(f"the results in {run.output.path} on the claim {run.output.claim_name}")
        lines.append(" and ".join(parts))
    for name in _by_claim(runs):
        claim = kubectl.get_one("pvc", name)
        if claim and not _reason_to_keep(claim, others):
            lines.append(f"the claim {name}, unless it holds another run's results")
    return lines


def delete(kubectl: Kubectl, runs: list[Run]) -> None:
    # Their pods must have ended before their files go.
    kubectl.delete(TRAININGS, *(run.name for run in runs if not run.is_deleted), flags=("--cascade=foreground",))
    for name, own in _by_claim(runs).items():
        paths = [run.output.path for run in own]
        if claim := kubectl.get_one("pvc", name):
            left = _remove(kubectl, own[0], paths) if claim["spec"].get("volumeName") else []
            reason = f"it also holds {', '.join(left)}" if left else _reason_to_keep(claim, _others(kubectl, []))
            if not reason:
                kubectl.delete("pvc", name)
            elif name in paths:
                kubectl.run("annotate", "pvc", name, f"{OUTPUT_ANNOTATION}-")
            log.info("the claim %s %s", name, f"stays, because {reason}" if reason else "is deleted")
        bookmarks = {found["metadata"]["name"] for found in kubectl.get("configmaps", selector=RUN_LABEL)}
        kubectl.delete("configmaps", *bookmarks.intersection(paths))


def _by_claim(runs: list[Run]) -> dict[str, list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if run.status.output and run.status.output.claim_name:
            groups.setdefault(run.status.output.claim_name, []).append(run)
    return groups


def _others(kubectl: Kubectl, runs: list[Run]) -> list[Object]:
    names = {run.name for run in runs if not run.is_deleted}
    return [resource for resource in kubectl.get(TRAININGS) if resource["metadata"]["name"] not in names]


def _reason_to_keep(claim: Object, others: list[Object]) -> str | None:
    if RUN_LABEL not in claim["metadata"].get("labels", {}):
        return "the operator did not make it"
    users = [other["metadata"]["name"] for other in others if claim["metadata"]["name"] in _claims_of(other)]
    return f"{', '.join(users)} uses it" if users else None


def _claims_of(resource: Object) -> Iterator[str | None]:
    spec, run = resource["spec"], Run.of(resource)
    yield run.output.claim_name if run.has_claim else None
    for part in (spec.get("storage", {}), *spec.get("pod", {}).get("mounts", ())):
        yield part.get("claimName")
    yield from (claim for claim, _ in _starts_still_needed(resource))


def _has_yet_to_read(resource: Object, source: Run) -> bool:
    wanted = source.output.claim_name, source.output.path
    return any((claim, path.partition("/")[0]) == wanted for claim, path in _starts_still_needed(resource))


def _starts_still_needed(resource: Object) -> Iterator[tuple[str | None, str]]:
    """Yields the claim and the path that a run, or a member, starts from, until it has a checkpoint of its own."""
    spec, saved = resource["spec"], Run.of(resource).status.checkpoints
    for name, part in ({member["name"]: member for member in spec.get("members", ())} or {"": spec}).items():
        if name not in saved and (start := part.get("initFrom") or spec.get("initFrom")):
            yield start.get("claimName") or spec.get("storage", {}).get("claimName"), start["path"]


def _remove(kubectl: Kubectl, run: Run, paths: list[str]) -> list[str]:
    """Deletes these directories of the run's claim, and returns what else that holds."""
    with helper(kubectl, run, [HelperPlacement()]) as call:
        command = [*call, "remove", RUNS_DIR, *paths]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise failure(f"the results on the claim {run.output.claim_name} were not deleted: {done.stderr}")
    left: list[str] = json.loads(done.stdout)
    return left
