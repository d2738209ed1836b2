import contextlib
import secrets

import pytest

from tests.cluster.lab import Lab
from tests.testbed import lifecycle, tools
from tests.testbed.cluster import DEVICE_CLASS, RUNTIME_CLASS
from tests.testbed.commands import Unavailable


@pytest.fixture(scope="session")
def cluster():
    with contextlib.ExitStack() as stack:
        try:
            running = stack.enter_context(lifecycle.running())
        except Unavailable as reason:
            pytest.skip(str(reason))
        yield running


@pytest.fixture
def without_dra(cluster):
    if tools.HAS_DRA:
        cluster.apply(DEVICE_CLASS, verb="delete")
    yield
    cluster.apply(RUNTIME_CLASS, *([DEVICE_CLASS] if tools.HAS_DRA else []))


@pytest.fixture
def lab(cluster):
    """A namespace of its own, which enforces the `restricted` profile."""
    made = Lab(cluster, f"lab-{secrets.token_hex(3)}")
    cluster.add_volumes()
    cluster.add_namespace(made.namespace)
    yield made
    # At once, because the next test may need the GPUs.
    made.kubectl("delete", "cmt,jobs", "--all", "--wait=false", check=False)
    cluster.kubectl("delete", "namespace", made.namespace, "--wait=false", check=False)


@pytest.fixture
def reinstalled(cluster):
    """For a test that changes the installation: it is put back afterwards."""
    yield cluster
    cluster.install()
