"""Suspends and resumes runs. A queued run's Job belongs to Kueue, so there the Workload is changed instead."""

import json
import logging

from kubectl_mpstrain.client import TRAININGS, Kubectl, Object, failure
from kubectl_mpstrain.locate import Run
from mpstrain.contract.resource.spec import QUEUE_LABEL

log = logging.getLogger("mpstrain.kubectl")

_WORKLOADS = "workloads.kueue.x-k8s.io"


def set_suspended(kubectl: Kubectl, run: Run, *, suspended: bool) -> bool:
    """Asks for the change, and returns whether the run can still make it."""
    if run.status.final:
        log.warning("%s has ended as %s. To go on from it, use `kubectl mpstrain retry`.", run.name, run.status.phase)
        return False
    job = kubectl.get_one("jobs", run.name) if run.status.job else None
    if job and QUEUE_LABEL in job["metadata"].get("labels", {}):
        workloads = kubectl.get(_WORKLOADS, selector=f"kueue.x-k8s.io/job-uid={job['metadata']['uid']}")
        if not workloads:
            raise failure(f"{run.name} is in a queue, and Kueue has made no Workload for it yet. Try again.")
        for workload in workloads:
            _patch(kubectl, _WORKLOADS, workload["metadata"]["name"], {"active": not suspended})
    else:
        _patch(kubectl, TRAININGS, run.name, {"suspend": suspended})
    return True


def _patch(kubectl: Kubectl, kind: str, name: str, spec: Object) -> None:
    kubectl.run("patch", kind, name, "--type=merge", f"--patch={json.dumps({'spec': spec})}")
