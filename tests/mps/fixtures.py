"""Machines with a stand-in driver, for any test."""

import sys

import pytest

from tests.mps.machine import workstation
from tests.testbed import drivers
from tests.testbed.commands import Unavailable

REAL = [pytest.param(version, marks=pytest.mark.daemon) for version in drivers.REAL_VERSIONS]


def machine_with(driver):
    if sys.platform != "linux":
        pytest.skip("MPS needs Linux")
    try:
        folder = drivers.simulated_driver() if driver == "simulated" else drivers.real_driver(driver)
    except Unavailable as error:
        pytest.skip(f"no {driver} driver: {error}")
    with workstation(folder) as machine:
        yield machine


@pytest.fixture
def simulated():
    yield from machine_with("simulated")


@pytest.fixture(params=REAL)
def real(request):
    yield from machine_with(request.param)


@pytest.fixture(params=["simulated", *REAL])
def either(request):
    yield from machine_with(request.param)


@pytest.fixture
def gpu(simulated):
    return simulated.run_torch("values")


@pytest.fixture
def null_gpu(simulated):
    return simulated.run_torch("null")
