"""Gives the Prometheus metrics about runs: what they cost, why they fail, and how each active one stands.

Their names are public, and the chart's alerts and dashboard rely on them.
"""

from collections.abc import Iterator

from prometheus_client import Counter
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from mpstrain.contract.report.reasons import Reason
from mpstrain.contract.resource.status import ConditionType, Phase, Status
from mpstrain_operator.controller.cache import Cache
from mpstrain_operator.controller.metrics import PREFIX

GPU_SECONDS = Counter(f"{PREFIX}_gpu_seconds", "Time for which runs held a GPU.", ["namespace"])
FAILED_ATTEMPTS = Counter(f"{PREFIX}_failed_attempts", "Pods that failed, retried or not.", ["namespace", "reason"])
FAILED_RUNS = Counter(f"{PREFIX}_failed_runs", "Runs that ended as Failed.", ["namespace", "reason"])

_KNOWN_REASONS = {str(reason) for reason in Reason}


def count_changes(namespace: str, old: Status, new: Status) -> None:
    """Counts what has happened between two statuses of one run. Call it once the new one is stored."""
    before, after = (status.usage.gpu_seconds if status.usage else 0 for status in (old, new))
    GPU_SECONDS.labels(namespace).inc(max(0, after - before))
    if new.last_failure and new.last_failure.pod != (old.last_failure and old.last_failure.pod):
        FAILED_ATTEMPTS.labels(namespace, _label(new.last_failure.reason)).inc()
    if new.phase == Phase.FAILED and not old.final:
        FAILED_RUNS.labels(namespace, _label(new.reason)).inc()


class ActiveRuns(Collector):
    """Reads its gauges from the cache at each scrape, so that a run's series end when the run does."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[GaugeMetricFamily]:
        info = _gauge("info", "1 for each run that has not ended.", "phase", "reason", "mps")
        retries = _gauge("retries", "Replacements counted against backoffLimit.")
        progress = _gauge("last_progress_timestamp_seconds", "When the run's progress last changed.")
        held = _gauge("gpu_held_since_timestamp_seconds", "When the run's present pod got its GPU.")
        for key, status in self._cache.active_statuses():
            info.add_metric([*key, str(status.phase), _label(status.reason), _mps_state(status)], 1)
            retries.add_metric(key, status.retries)
            if status.last_progress_time:
                progress.add_metric(key, status.last_progress_time.timestamp())
            if status.usage and status.usage.held_since:
                held.add_metric(key, status.usage.held_since.timestamp())
        yield from (info, retries, progress, held)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"{PREFIX}_run_{name}", meaning, labels=["namespace", "run", *labels])


def _mps_state(status: Status) -> str:
    if status.process_sharing == "none":
        return "not_requested"
    validated = status.condition(ConditionType.MPS_VALIDATED)
    return {"True": "validated", "False": "not_validated"}.get(validated.status if validated else "", "no_evidence")


def _label(reason: str | None) -> str:
    """A user's own code can report any reason, and must not be able to make new series without end."""
    return reason if reason and reason in _KNOWN_REASONS else "Other"
