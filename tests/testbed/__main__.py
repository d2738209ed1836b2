"""`python -m tests.testbed COMMAND`, which the Makefile calls."""

import argparse
import sys

from tests.testbed import demo, lifecycle, tools
from tests.testbed.cache import REPOSITORY
from tests.testbed.cluster import CHART
from tests.testbed.commands import TestbedError, run, say


def up():
    lifecycle.up(tied=False)
    lifecycle.write_env_file()
    say("the cluster is up, with two simulated GPUs. Reach it after `. .cluster/env`.")


def lint():
    print(run(tools.helm(), "lint", "--strict", CHART, "--set=image.registry=registry.invalid").stdout)
    run(tools.actionlint(), *(REPOSITORY / ".github/workflows").iterdir())


COMMANDS = {"up": up, "down": lifecycle.down, "demo": demo.main, "lint": lint}

parser = argparse.ArgumentParser()
parser.add_argument("command", choices=COMMANDS)
try:
    COMMANDS[parser.parse_args().command]()
except TestbedError as error:
    sys.exit(f"testbed: {error}")
