"""Runs the cluster's tests on the oldest Kubernetes that the chart allows. Those that need DRA skip."""

import os
import sys

from tests.testbed import lifecycle
from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import Unavailable, run_aloud

VERSION = "1.30"


def check():
    if lifecycle.keeper():
        raise Unavailable("a cluster of another version is running. End it with `make cluster-down`")
    # The G1's tests take minutes, and are about the trainer.
    pytest = sys.executable, "-m", "pytest", "tests/cluster", "-k", "not g1"
    run_aloud(*pytest, "-rs", env=os.environ | {"TESTBED_KUBERNETES": VERSION}, cwd=REPOSITORY)
