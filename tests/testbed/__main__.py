"""`python -m tests.testbed COMMAND`, which the Makefile calls."""

import argparse
import os
import shutil
import sys

from mpstrain import __version__
from tests.testbed import builder, demo, images, lifecycle, tools
from tests.testbed.cache import REPOSITORY
from tests.testbed.cluster import CHART
from tests.testbed.commands import TestbedError, Unavailable, run, say


def up():
    lifecycle.up(tied=False)
    lifecycle.write_env_file()
    say("the cluster is up, with two simulated GPUs. Reach it after `. .cluster/env`.")


def lint():
    print(run(tools.helm(), "lint", "--strict", CHART, "--set=image.registry=registry.invalid").stdout)
    run(tools.actionlint(), *(REPOSITORY / ".github/workflows").iterdir())


def build_images():
    """With REGISTRY, TAG and PUSH from the environment."""
    registry, tag = os.environ.get("REGISTRY") or "localhost", os.environ.get("TAG") or __version__
    engines = [name for name in ("docker", "podman", "buildah") if shutil.which(name)]
    working = next((name for name in engines if run(name, "info", check=False).returncode == 0), None)
    if working:
        engine = builder.Builder((working,), can_mount=working != "docker", show_output=True)
    elif reason := lifecycle.obstacle():
        raise Unavailable(f"install docker, podman or buildah. The testbed's own builder cannot run: {reason}")
    else:
        engine = images.with_base()
    for image in builder.IMAGES:
        reference = f"{registry.rstrip('/')}/mpstrain-{image}:{tag}"
        engine.build(image, reference)
        if os.environ.get("PUSH", "0") not in ("", "0"):
            engine("push", reference)
        say(f"built {reference}")


COMMANDS = {"up": up, "down": lifecycle.down, "demo": demo.main, "lint": lint, "images": build_images}

parser = argparse.ArgumentParser()
parser.add_argument("command", choices=COMMANDS)
try:
    COMMANDS[parser.parse_args().command]()
except TestbedError as error:
    sys.exit(f"testbed: {error}")
