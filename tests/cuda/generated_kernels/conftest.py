"""These tests need interpreted kernels in their process, so ../test_generated_kernels.py starts a pytest for them."""

import os

collect_ignore_glob = [] if os.environ.get("SIMULATED_KERNELS") == "interpreted" else ["test_*.py"]
