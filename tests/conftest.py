"""Rules for the whole suite."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

# Tests share a few cores with each other, and with the processes that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Under `nohup` or `&` these are ignored, which the programs that the tests signal would inherit.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.mps.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """The trainer notes there which tasks its user has trained."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # There is one cluster, so its tests stay on one worker. They mostly wait, so they go first.
    for item in items:
        if item.get_closest_marker("cluster"):
            item.add_marker(pytest.mark.xdist_group("cluster"))
        elif item.get_closest_marker("xdist_group"):
            # The other group needs Warp's kernels, which take minutes to compile.
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: not item.get_closest_marker("cluster"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    may_skip = item.get_closest_marker("gpu") or item.get_closest_marker("history")
    if report.skipped and os.environ.get("CI") == "true" and not may_skip:
        report.outcome = "failed"
        report.longrepr = (
            f"With CI=true only tests that need a GPU or git's history may skip. This one said: {report.longrepr}"
        )
    return report
