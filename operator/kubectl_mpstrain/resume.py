"""Suspends and resumes runs, and goes on in a new run from the whole state of one that has ended.

A queued run's Job belongs to Kueue, so there the Workload is changed instead. A retry shares the earlier run's claim,
so nothing is copied and shipped code is there already. It has a run directory of its own, so the earlier results and
their evidence stay as they are.
"""

import copy
import json
import logging
from collections.abc import Mapping

from kubectl_mpstrain import variants
from kubectl_mpstrain.client import TRAININGS, Kubectl, Object, failure
from kubectl_mpstrain.locate import RETRY_ENDING, Run
from mpstrain.api.report import saved_iteration
from mpstrain.api.spec import QUEUE_LABEL, RUN_LABEL, SOURCE_ANNOTATION, SWEEP_LABEL, Spec, parse_resource
from mpstrain.api.status import Phase
from mpstrain.config.keys import invalid

log = logging.getLogger("mpstrain.kubectl")

_WORKLOADS = "workloads.kueue.x-k8s.io"
_JOB_UID = "kueue.x-k8s.io/job-uid"


def set_suspended(kubectl: Kubectl, runs: list[Run], *, suspended: bool) -> list[str]:
    """Asks for the change, in a few calls for any number of runs. Returns the names of those that can still make it."""
    for run in runs:
        if run.status.final:
            log.warning(
                "%s has ended as %s. To go on from it, use `kubectl mpstrain retry`.", run.name, run.status.phase
            )
    names = [run.name for run in runs if not run.status.final]
    jobs = [job["metadata"] for job in kubectl.get("jobs", selector=RUN_LABEL) if job["metadata"]["name"] in names]
    queued = {job["uid"]: job["name"] for job in jobs if QUEUE_LABEL in job["labels"]}
    found = kubectl.get(_WORKLOADS, selector=f"{_JOB_UID} in ({','.join(queued)})") if queued else []
    if waiting := queued.keys() - {workload["metadata"]["labels"][_JOB_UID] for workload in found}:
        raise failure(f"{queued[min(waiting)]} is in a queue, and Kueue has made no Workload for it yet. Try again.")
    _patch(kubectl, _WORKLOADS, [workload["metadata"]["name"] for workload in found], {"active": not suspended})
    _patch(kubectl, TRAININGS, [name for name in names if name not in queued.values()], {"suspend": suspended})
    return names


def _patch(kubectl: Kubectl, kind: str, names: list[str], spec: Object) -> None:
    if names:
        kubectl.run("patch", kind, *names, "--type=merge", f"--patch={json.dumps({'spec': spec})}")


def worth_retrying(resources: list[Object], *, finished_too: bool) -> list[Object]:
    """Returns those of a sweep's runs that have failed, or have ended, and that no other of them goes on from."""
    runs = [Run.of(resource) for resource in resources]
    phases = (Phase.FAILED, Phase.SUCCEEDED) if finished_too else (Phase.FAILED,)
    worth = [
        resource
        for resource, run in zip(resources, runs, strict=True)
        if run.status.phase in phases and not run.is_retried_among(runs)
    ]
    if not worth:
        raise invalid(f"none of those runs has {'ended' if finished_too else 'failed'} without being retried.")
    return worth


def successor(resource: Object, settings: Mapping[str, object]) -> Object:
    """Returns the checked resource of the new run, or raises InputError."""
    run, document = Run.of(resource), copy.deepcopy(resource)
    if not run.status.final:
        raise invalid(f"{run.name} has not ended. A suspended run goes on with `kubectl mpstrain resume`.")
    # A second retry takes the first one's ending off its name, so that names do not grow.
    document["metadata"]["name"] = f"{RETRY_ENDING.sub('', run.name)[:46].rstrip('-')}-retry"
    document["spec"]["suspend"] = False
    # A claim that was never bound may be of a class that does not exist, and holds nothing.
    has_files = any(
        {"code", "initFrom"} & part.keys() for part in (document["spec"], *document["spec"].get("members", ()))
    )
    if run.has_claim and (run.status.start_time or has_files):
        document["spec"]["storage"] = {"claimName": run.output.claim_name}
        parts = {member["name"]: member for member in document["spec"].get("members", ())} or {"": document["spec"]}
        # One that has no checkpoint starts from where it did before.
        for name in parts.keys() & run.status.checkpoints.keys():
            parts[name]["initFrom"] = {"path": run.path_of(name)}
    (new,) = variants.expand(document, settings, [{}])
    _refuse_if_nothing_is_left(run, parse_resource(new).spec)
    # `watch -l` and `fetch -l` of a sweep then find its retries too.
    new["metadata"]["labels"] |= {SWEEP_LABEL: run.labels[SWEEP_LABEL]} if SWEEP_LABEL in run.labels else {}
    new["metadata"]["annotations"][SOURCE_ANNOTATION] = run.identity
    return new


def _refuse_if_nothing_is_left(run: Run, spec: Spec) -> None:
    """A pack needs only one member that has something left. The others stay finished."""
    progress = {member.name: member.progress for member in run.status.members or ()} or {"": run.status.progress}
    most = 0
    for name, trainer in spec.trainers().items():
        saved, own = saved_iteration(run.status.checkpoints.get(name)), progress.get(name)
        # Only the checkpoint knows how much of a time limit is left.
        is_timed = "training.max_minutes" in trainer.request().overrides
        if not (run.has_claim and saved and own) or is_timed or (trainer.iterations or own.total) > saved:
            return
        most = max(most, saved)
    done = "has completed" if run.status.phase == Phase.SUCCEEDED else "has a checkpoint after"
    raise invalid(f"{run.name} {done} {most} iterations. Ask for more in all, as in iterations={2 * most}.")
