"""Provides a pod that mounts a run's claim, because files can reach a claim, or leave it, only through one.

It is the run's own trainer, or a short-lived helper. The helper is a Job and not a bare pod, so that the cluster
removes it even if the plugin is killed.
"""

import contextlib
import functools
import inspect
import logging
import secrets
import time
from collections.abc import Iterator, Sequence

from kubectl_mpstrain import remote
from kubectl_mpstrain.client import Kubectl, Object, failure
from kubectl_mpstrain.locate import Run
from mpstrain.api.errors import MpstrainError
from mpstrain.api.pod import IMAGE_ERRORS, RUNS_DIR
from mpstrain.api.schema import parse_quantity
from mpstrain.api.spec import GROUP, NOT_IN_BACKUPS, QUEUE_LABEL, mounted_label, passed_on
from mpstrain.api.status import Access, HelperPlacement

log = logging.getLogger("mpstrain.kubectl")

_RUN_REMOTE = ("python", "-I", "-c", inspect.getsource(remote))
# A volume that has its place may be within reach of tainted or cordoned nodes alone.
_ANY_NODE = [{"operator": "Exists", "effect": "NoSchedule"}]
_RIGHTS = {
    "create jobs": ("create", "jobs.batch"),
    "create pods/exec": ("create", "pods", "--subresource=exec"),
    "delete jobs": ("delete", "jobs.batch"),
}

HELPER_LABEL = f"{GROUP}/helper"
CONTAINER = "helper"
_LIFETIME_S = 6 * 3600
_REQUEST_AND_LIMIT = {"cpu": ("10m", "1"), "memory": ("64Mi", "512Mi")}

# This allows for a new node's start. Time in a queue does not count.
_START_TIMEOUT_S = 600
# After this long without a node, the next placement is tried. A volume that is still being made needs some of it.
_PATIENCE_S = 15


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


def few_resources(limit_rules: list[Object]) -> Object:
    """Returns the helper's small requests and limits, moved into the bounds that the LimitRanges' rules set."""
    resources: Object = {"requests": {}, "limits": {}}
    for name, own in _REQUEST_AND_LIMIT.items():
        least, most, ratios = (
            [rules[bound][name] for rules in limit_rules if name in rules.get(bound, {})]
            for bound in ("min", "max", "maxLimitRequestRatio")
        )
        request, limit = (min([max([amount, *least], key=parse_quantity), *most], key=parse_quantity) for amount in own)
        resources["requests"][name], resources["limits"][name] = limit if ratios else request, limit
    return resources


def helper_job(
    name: str,
    run_labels: dict[str, str],
    command: list[str],
    claim: str,
    access: Access,
    placement: HelperPlacement,
    *,
    read_only: bool,
) -> Object:
    """Returns a Job that runs `command` with the claim mounted, as the user who owns the results."""
    own_labels = {HELPER_LABEL: name, mounted_label(claim): "true", "sidecar.istio.io/inject": "false"}
    labels = run_labels | NOT_IN_BACKUPS | own_labels
    where = placement.manifest()
    identity = {"runAsUser": access.run_as_user, "runAsGroup": access.fs_group, "fsGroup": access.fs_group}
    container = {
        "name": CONTAINER,
        "image": access.image,
        "command": command,
        "resources": where.pop("resources"),
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": "runs", "mountPath": RUNS_DIR}],
    }
    pod: Object = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "imagePullSecrets": [{"name": secret} for secret in access.image_pull_secrets],
        **where,
        "securityContext": {
            "runAsNonRoot": True,
            **{field: number for field, number in identity.items() if number is not None},
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [{"name": "runs", "persistentVolumeClaim": {"claimName": claim, "readOnly": read_only}}],
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": _LIFETIME_S,
            "ttlSecondsAfterFinished": 0,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }


def wait_for_pod(kubectl: Kubectl, job_name: str, queue: str | None, *, is_last: bool) -> str | None:
    """Returns the name of the Job's pod once it runs, or None if it finds no node and another placement is left."""
    began, told = time.monotonic(), None
    while True:
        pod = next(iter(kubectl.get("pods", selector=f"{HELPER_LABEL}={job_name}")), None)
        if pod and phase_of(pod) == "Running":
            return str(pod["metadata"]["name"])
        if pod is None and _wait_in_queue(kubectl, job_name, queue):
            began = time.monotonic()
        if pod is None and (refusals := _refusals(kubectl, job_name)):
            raise failure(f"the cluster refused the helper pod: {refusals}")
        waited, cause = time.monotonic() - began, _cause_of_wait(pod) if pod else "its Job made no pod"
        if pod and any(waiting.get("reason") in IMAGE_ERRORS for _, waiting in _waiting_containers(pod)):
            raise failure(
                f"the helper pod's image cannot be pulled: {cause}. Name another with --helper-image. Any image that "
                "has `python` 3.11 or later will do, such as the chart's present mpstrain-mps."
            )
        if waited > _START_TIMEOUT_S:
            raise failure(f"the helper pod did not start in {_START_TIMEOUT_S} s: {cause}")
        if waited > _PATIENCE_S and pod and _unschedulable(pod) and not is_last:
            return None
        if waited > _PATIENCE_S and cause != told:
            log.info("waiting for the helper pod: %s", told := cause)
        time.sleep(0.3)


def _wait_in_queue(kubectl: Kubectl, job_name: str, queue: str | None) -> bool:
    """Waits for as long as Kueue holds the Job back, and returns whether it did.

    The Job joins the run's queue only if it must, since it may have to wait there behind whole runs.
    """

    def held_job() -> Object | None:
        return next((job for job in kubectl.get("jobs", job_name) if job["spec"].get("suspend")), None)

    job = held_job()
    if job is None:
        return False
    if assigned := job["metadata"]["labels"].get(QUEUE_LABEL):
        queue = assigned
    elif queue:
        kubectl.run("label", "jobs", job_name, f"{QUEUE_LABEL}={queue}")
    else:
        raise failure(
            "the cluster suspended the helper's Job, as Kueue does with a Job that names no queue. "
            f"Give the run, or its claim, the label {QUEUE_LABEL}."
        )
    log.info("waiting for Kueue to admit the helper's Job %s from queue %s", job_name, queue)
    while held_job():
        time.sleep(1)
    return True


def phase_of(pod: Object) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def _unschedulable(pod: Object) -> Object | None:
    """Returns the condition in which the scheduler says why the pod has no node."""
    conditions = pod.get("status", {}).get("conditions", ())
    return next((found for found in conditions if (found["type"], found["status"]) == ("PodScheduled", "False")), None)


def _waiting_containers(pod: Object) -> list[tuple[Object, Object]]:
    status = pod.get("status", {})
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return [(container, container.get("state", {}).get("waiting", {})) for container in containers]


def _cause_of_wait(pod: Object) -> str:
    """Quotes what the kubelet or the scheduler says about a pod that has not started."""
    for container, waiting in _waiting_containers(pod):
        if message := waiting.get("message"):
            return f"container {container['name']}, image {container.get('image')}: {message}"
    if condition := _unschedulable(pod):
        return str(condition.get("message", ""))
    return f"pod {pod['metadata']['name']} is starting"


def _refusals(kubectl: Kubectl, job_name: str) -> str:
    """Returns why the Job could not create its pod, which a quota or Pod Security tells only in events."""
    about = f"--field-selector=involvedObject.name={job_name},reason=FailedCreate"
    return kubectl.run("get", "events", about, "--output=jsonpath={.items[*].message}")
