"""These tests need the simulated GPU in their own process, so ../test_in_process.py starts a pytest for them."""

import os

collect_ignore_glob = [] if "SIMULATED_GPUS" in os.environ else ["test_*.py"]
