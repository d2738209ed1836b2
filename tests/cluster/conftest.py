import contextlib

import pytest

from tests.cluster.lab import new_lab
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
    with new_lab(cluster) as made:
        yield made


@pytest.fixture
def reinstalled(cluster):
    """For a test that changes the installation: it is put back afterwards."""
    yield cluster
    cluster.install()
