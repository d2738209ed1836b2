"""Provides a pod that mounts a run's claim, because files can reach a claim, or leave it, only through one.

It is a short-lived helper pod, or the run's own trainer.
"""

import contextlib
import functools
import inspect
import logging
import secrets
from collections.abc import Iterator, Sequence

from kubectl_mpstrain import remote
from kubectl_mpstrain.client import Kubectl, Object, failure
from kubectl_mpstrain.helper_job import CONTAINER, few_resources, helper_job
from kubectl_mpstrain.helper_start import phase_of, wait_for_pod
from kubectl_mpstrain.locate import Run
from mpstrain.contract.report.errors import MpstrainError
from mpstrain.contract.resource.labels import passed_on
from mpstrain.contract.resource.spec import QUEUE_LABEL
from mpstrain.contract.resource.status import HelperPlacement

log = logging.getLogger("mpstrain.kubectl")

_RUN_REMOTE = ("python", "-I", "-c", inspect.getsource(remote))
# A volume that has its place may be within reach of tainted or cordoned nodes alone.
_ANY_NODE = [{"operator": "Exists", "effect": "NoSchedule"}]
_RIGHTS = {
    "create jobs": ("create", "jobs.batch"),
    "create pods/exec": ("create", "pods", "--subresource=exec"),
    "delete jobs": ("delete", "jobs.batch"),
}


@contextlib.contextmanager
def helper(kubectl: Kubectl, run: Run, writer_placements: Sequence[HelperPlacement] = ()) -> Iterator[list[str]]:
    """Starts the pod, and yields the start of a command line that calls a function of `remote` in it.

    The claim is mounted read-only unless `writer_placements` says where a pod may bind it.
    """
    output = run.output
    if not (output.access and output.claim_name):
        raise failure(f"{output.path} has ephemeral storage, so there is no claim to reach.")
    claim = kubectl.get_one("pvc", output.claim_name)
    if claim is None:
        raise failure(f"the claim {output.claim_name} does not exist. Was it deleted?")
    if "deletionTimestamp" in claim["metadata"]:
        # No new pod may mount such a claim.
        call = in_trainer(kubectl, run)
        if call is None:
            raise failure(f"the claim {output.claim_name} is being deleted, and no trainer is left to read it through.")
        yield call
        return
    _check_rights(kubectl)
    access = output.access.model_copy(update={"image": kubectl.helper_image or output.access.image})
    labels = claim["metadata"].get("labels", {}) | run.labels
    for placement in (placements := _placements(kubectl, claim, writer_placements)):
        name, is_last = f"mpstrain-helper-{secrets.token_hex(4)}", placement is placements[-1]
        sized = placement.model_copy(update={"resources": placement.resources or few_resources(_limits(kubectl))})
        job = helper_job(
            name,
            passed_on(labels, with_queue=False),
            [*_RUN_REMOTE, "idle"],
            output.claim_name,
            access,
            sized,
            read_only=not writer_placements,
        )
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(kubectl.delete, "jobs", name, flags=("--cascade=foreground", "--timeout=2m"))
            kubectl.create([job])
            if pod_name := wait_for_pod(kubectl, name, labels.get(QUEUE_LABEL), is_last=is_last):
                yield _call_in(kubectl, pod_name, CONTAINER)
                return
        log.info("no node that is there now suits the run, so the helper pod asks for all that the run needs")


def in_trainer(kubectl: Kubectl, run: Run) -> list[str] | None:
    """Returns such a command line for the run's own trainer, or None if that is not running."""
    pod = run.status.pod
    is_alive = pod and pod.exit_code is None and run.status.phase == "Running"
    return _call_in(kubectl, pod.name, "trainer") if pod and is_alive else None


def _call_in(kubectl: Kubectl, pod: str, container: str) -> list[str]:
    return kubectl.command("exec", "--stdin", f"--container={container}", pod, "--", *_RUN_REMOTE)


@functools.cache
def _check_rights(kubectl: Kubectl) -> None:
    if missing := [name for name, request in _RIGHTS.items() if kubectl.is_denied(*request)]:
        raise failure(
            f"you may not {', or '.join(missing)} in this namespace, and a claim can be reached only through a pod. "
            "Ask for the role `edit`, which has those rights."
        )


def _limits(kubectl: Kubectl) -> list[Object]:
    """Returns the rules of the namespace's LimitRanges. A user who may not read them hears of them from the Job."""
    with contextlib.suppress(MpstrainError):
        return [rules for found in kubectl.get("limitranges") for rules in found["spec"].get("limits") or ()]
    return []


def _placements(kubectl: Kubectl, claim: Object, for_writer: Sequence[HelperPlacement]) -> Sequence[HelperPlacement]:
    """Returns where to try the pod. Only a writer may be the first to use a claim, since that fixes its place."""
    name = claim["metadata"]["name"]
    if claim["spec"].get("volumeName"):
        return [HelperPlacement(tolerations=_ANY_NODE, affinity=_affinity_to_attached_node(kubectl, name))]
    if not for_writer:
        raise failure(f"the run has written nothing yet: its claim {name} has no volume.")
    return for_writer


def _affinity_to_attached_node(kubectl: Kubectl, claim: str) -> Object | None:
    """Selects the node where a pod is using the claim, if any, since most volumes attach to one node at a time."""
    for pod in kubectl.get("pods"):
        claims = [volume.get("persistentVolumeClaim", {}).get("claimName") for volume in pod["spec"].get("volumes", ())]
        node = pod["spec"].get("nodeName")
        if claim in claims and node and phase_of(pod) not in ("Succeeded", "Failed"):
            term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
            return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    return None
