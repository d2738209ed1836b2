"""Decides where a run's results go. The claim, the Job and `status.output` all follow this one answer."""

from mpstrain.contract.resource.spec import Spec, Storage
from mpstrain.contract.resource.status import Access, Output
from mpstrain_operator.manifests.metadata import unique_name
from mpstrain_operator.objects import Object
from mpstrain_operator.settings import Settings


def output_of(resource: Object, spec: Spec, settings: Settings, restored: Output | None = None) -> Output:
    """Returns the claim, the run directory on it, and the identity with which the plugin can reach them.

    A run that was restored from a backup keeps the place that it had, which `restored` gives.
    """
    pod, defaults, storage = spec.pod, settings.run_defaults, spec.storage or Storage()
    run_directory = restored.path if restored else unique_name(resource)
    secrets = defaults.image_pull_secrets if pod.image_pull_secrets is None else pod.image_pull_secrets
    assigned = settings.platform.assigned_user_ids
    return Output(
        claim_name=None if spec.probe_only or storage.ephemeral else storage.claim_name or run_directory,
        path=run_directory,
        access=Access(
            image=settings.images.mps,
            image_pull_secrets=[secret.name for secret in secrets],
            run_as_user=pod.run_as_user or (None if assigned else defaults.run_as_user),
            fs_group=pod.fs_group or (None if assigned else defaults.fs_group),
        ),
    )
