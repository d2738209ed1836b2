"""Declares the operator's Prometheus metrics in one place, because their names are public and alerts rely on them."""

from prometheus_client import Counter, Gauge, Histogram

_PREFIX = "mpstrain_operator"

PASSES = Histogram(f"{_PREFIX}_pass_seconds", "Time for one pass over one run.")
FAILED_PASSES = Counter(f"{_PREFIX}_failed_passes", "Passes that ended in an error, and are tried again.")
REQUESTS = Counter(f"{_PREFIX}_api_requests", "Requests to the API server, watches aside.", ["method"])
FAILED_PULLS = Counter(f"{_PREFIX}_failed_pulls", "Live reports that a trainer did not give.")
QUEUE_DEPTH = Gauge(f"{_PREFIX}_queue_depth", "Runs that wait for a pass.")
RUNS = Gauge(f"{_PREFIX}_runs", "Runs in each phase.", ["phase"])
WATCHES_HEALTHY = Gauge(f"{_PREFIX}_watches_healthy", "1 while lists succeed and the watches keep up with them.")
