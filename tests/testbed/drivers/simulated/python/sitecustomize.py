"""Python imports this as it starts, wherever this folder is on PYTHONPATH."""

import simulated_gpu  # noqa: F401
