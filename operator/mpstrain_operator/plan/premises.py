"""Completes what was observed, so that the policies need to know nothing of the chart's defaults or of backups."""

from dataclasses import replace

from mpstrain_operator.plan import backup
from mpstrain_operator.plan.model import Observed
from mpstrain_operator.settings import Settings


def completed(observed: Observed, settings: Settings) -> Observed:
    """Returns the run with the chart's time limits where it sets none, and with the status to start from."""
    resource, defaults = observed.resource, settings.run_defaults
    limits = {
        "startDeadlineSeconds": defaults.start_deadline_seconds,
        "ttlSecondsAfterFinished": defaults.ttl_seconds_after_finished,
    }
    spec = {name: seconds for name, seconds in limits.items() if seconds is not None} | resource["spec"]
    status = backup.status_to_start_from(resource, observed.status)
    return replace(observed, resource=resource | {"spec": spec}, status=status)
