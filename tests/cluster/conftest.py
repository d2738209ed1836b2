import secrets

import pytest

from tests.cluster.lab import Lab
from tests.testbed import lifecycle


@pytest.fixture(scope="session")
def cluster():
    if reason := lifecycle.obstacle():
        pytest.skip(f"cannot start a cluster here: {reason}")
    with lifecycle.running() as running:
        yield running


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
