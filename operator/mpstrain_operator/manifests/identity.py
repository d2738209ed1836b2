"""Names what belongs to a run: the labels and the owner of its objects, and the place where its results go."""

from mpstrain.api.spec import API_VERSION, KIND, QUEUE_LABEL, RUN_LABEL, Spec, Storage, passed_on
from mpstrain.api.status import Access, Output
from mpstrain_operator.objects import Object, uid_of
from mpstrain_operator.settings import Settings


def own_labels(resource: Object) -> dict[str, str]:
    """Returns the labels that every object of this run carries. The watches select on one of them."""
    return {"app.kubernetes.io/managed-by": "mpstrain", RUN_LABEL: resource["metadata"]["name"]}


def inherited_labels(resource: Object, settings: Settings, *, with_queue: bool) -> dict[str, str]:
    """Returns the resource's labels that are passed on, with the chart's queue if the resource names none."""
    queue = settings.run_defaults.queue_name
    labels = ({QUEUE_LABEL: queue} if queue else {}) | resource["metadata"].get("labels", {})
    return passed_on(labels, with_queue=with_queue)


def owner_reference(resource: Object) -> Object:
    """Returns the reference that makes Kubernetes delete an object with the resource, and wait for it if asked to."""
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": resource["metadata"]["name"], "uid": uid_of(resource)}
    return owner | {"controller": True, "blockOwnerDeletion": True}


def unique_name(resource: Object) -> str:
    """Returns a name that a later resource of the same name will not have."""
    return f"{resource['metadata']['name']}-{uid_of(resource)[:8]}"


def output_of(resource: Object, spec: Spec, settings: Settings, restored: Output | None = None) -> Output:
    """Returns the claim, the run directory on it, and the identity with which the plugin can reach them.

    A run that was restored from a backup keeps the place that it had, which `restored` gives.
    """
    pod, defaults, storage = spec.pod, settings.run_defaults, spec.storage or Storage()
    run_directory = restored.path if restored else unique_name(resource)
    secrets = dict.fromkeys(secret.name for secret in (*defaults.image_pull_secrets, *(pod.image_pull_secrets or ())))
    assigned = settings.platform.assigned_user_ids
    return Output(
        claim_name=None if spec.probe_only or storage.ephemeral else storage.claim_name or run_directory,
        path=run_directory,
        access=Access(
            image=settings.images.mps,
            image_pull_secrets=list(secrets),
            run_as_user=pod.run_as_user or (None if assigned else defaults.run_as_user),
            fs_group=pod.fs_group or (None if assigned else defaults.fs_group),
        ),
    )
