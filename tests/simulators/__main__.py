"""`make test-simulators`: installs the simulators that are named, or all, and runs each one's checks beside it."""

import os
import sys
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

from tests.testbed.cache import REPOSITORY, cached, digest
from tests.testbed.commands import TestbedError, run, run_aloud, say


class Simulator(NamedTuple):
    checks: str
    packages: tuple[str, ...]
    # This is one of mpstrain's own extras.
    extra: str = ""


# The examples run on an earlier torch than the other tests do. mjlab's torchvision decides which one mjlab gets.
_TORCH = "torch==2.13.0"
SIMULATORS = {
    "motrix": Simulator("example_checks.py", ("motrixsim==0.10.1", _TORCH)),
    "drake": Simulator("example_checks.py", ("drake==1.51.1", _TORCH)),
    "newton": Simulator("example_checks.py", ("newton==1.9.0", _TORCH)),
    "genesis": Simulator("example_checks.py", ("genesis-world==1.4.5", _TORCH)),
    "mjlab": Simulator("mjlab_checks.py", ("mjlab==1.6.1",), extra="[mjlab]"),
    # This is a robot's controller, which drives MuJoCo here.
    "holosoma": Simulator("holosoma_checks.py", ("holosoma-inference==0.1.3", _TORCH)),
}


def install(name, simulator):
    """Returns the Python of an environment that holds the simulator, and mpstrain as it is now."""

    def build(folder):
        say(f"installing {' '.join(simulator.packages)} in {folder}")
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", f"{REPOSITORY}{simulator.extra}", *simulator.packages, "pytest")

    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    needs = project["dependencies"], project["optional-dependencies"], simulator, sys.version
    folder = cached(f"simulators/{name}-{digest(*needs)}", build)
    run(folder / "bin/pip", "install", "--no-deps", "--force-reinstall", REPOSITORY)
    run(folder / "bin/pip", "check")
    return folder / "bin/python"


def outcome_of(name):
    started, simulator = time.monotonic(), SIMULATORS[name]
    # The project's settings and fixtures for pytest need the development tools, which are not installed there.
    alone = f"--config-file={os.devnull}", f"--rootdir={REPOSITORY}", "--noconftest", "-p", "no:cacheprovider"
    try:
        pytest = install(name, simulator), "-m", "pytest", *alone, "--verbose"
        checks = Path(__file__).with_name(simulator.checks)
        run_aloud(
            *pytest, checks, cwd=REPOSITORY, env=os.environ | {"SIMULATOR": name, "TRAINER_PYTHON": sys.executable}
        )
    except TestbedError as error:
        return f"FAILED: {error}"
    return f"passed in {time.monotonic() - started:.0f} s"


if unknown := set(sys.argv[1:]) - SIMULATORS.keys():
    sys.exit(f"unknown simulator {unknown.pop()}. Choose among {', '.join(SIMULATORS)}.")
outcomes = {name: outcome_of(name) for name in sys.argv[1:] or SIMULATORS}
for name, outcome in outcomes.items():
    print(f"{name}: {outcome}")
sys.exit(not all(outcome.startswith("passed") for outcome in outcomes.values()))
