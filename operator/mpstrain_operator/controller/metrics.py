"""Gives the Prometheus metrics about the operator and about runs: what they cost, why they fail, and how they stand.

Their names are public, and the chart's alerts and dashboard rely on them.
"""

from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from mpstrain.api.errors import Reason
from mpstrain.api.status import ConditionType, Phase, Status
from mpstrain_operator.controller.cache import Cache

PREFIX = "mpstrain_operator"

PASSES = Histogram(f"{PREFIX}_pass_seconds", "Time for one pass over one run.")
FAILED_PASSES = Counter(f"{PREFIX}_failed_passes", "Passes that ended in an error, and are tried again.")
REQUESTS = Counter(f"{PREFIX}_api_requests", "Requests to the API server, watches aside.", ["method"])
FAILED_PULLS = Counter(f"{PREFIX}_failed_pulls", "Live reports that a trainer did not give.")
QUEUE_DEPTH = Gauge(f"{PREFIX}_queue_depth", "Runs that wait for a pass.")
RUNS = Gauge(f"{PREFIX}_runs", "Runs in each phase.", ["phase"])
WATCHES_HEALTHY = Gauge(f"{PREFIX}_watches_healthy", "1 while lists succeed and the watches keep up with them.")
REFUSED_NAMESPACES = Gauge(f"{PREFIX}_refused_namespaces", "Namespaces that are gone, or refuse the operator.")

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
