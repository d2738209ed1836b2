"""Declares the Prometheus metrics about the operator itself. Their names are public, and alerts rely on them."""

from prometheus_client import Counter, Gauge, Histogram

PREFIX = "mpstrain_operator"

PASSES = Histogram(f"{PREFIX}_pass_seconds", "Time for one pass over one run.")
FAILED_PASSES = Counter(f"{PREFIX}_failed_passes", "Passes that ended in an error, and are tried again.")
REQUESTS = Counter(f"{PREFIX}_api_requests", "Requests to the API server, watches aside.", ["method"])
FAILED_PULLS = Counter(f"{PREFIX}_failed_pulls", "Live reports that a trainer did not give.")
QUEUE_DEPTH = Gauge(f"{PREFIX}_queue_depth", "Runs that wait for a pass.")
RUNS = Gauge(f"{PREFIX}_runs", "Runs in each phase.", ["phase"])
WATCHES_HEALTHY = Gauge(f"{PREFIX}_watches_healthy", "1 while lists succeed and the watches keep up with them.")
