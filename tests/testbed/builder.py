"""Runs the Dockerfiles of images/ with docker, podman or buildah."""

import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import TestbedError, run

IMAGES = ("operator", "mps", "trainer")
# The Dockerfiles' arguments, each taken from the variable of its name.
ARGUMENTS = ("BASE", "PIP_CERT", "PIP_INDEX_URL", "PIP_FIND_LINKS", "TORCH_INDEX_URL")


def arguments():
    return {name: os.environ[name] for name in ARGUMENTS if os.environ.get(name)}


@dataclass(frozen=True)
class Builder:
    command: tuple
    flags: dict = field(default_factory=dict)  # by subcommand
    defaults: dict = field(default_factory=dict)
    can_mount: bool = True
    show_output: bool = False

    def __call__(self, subcommand, *words):
        """Run a subcommand, and return its output unless that is shown."""
        command = (*self.command, subcommand, *self.flags.get(subcommand, ()), *words)
        if not self.show_output:
            return run(*command).stdout.strip()
        if code := subprocess.call(command):
            raise TestbedError(f"`{subcommand}` exited {code}; its output is above")
        return ""

    def build(self, image, reference, *flags):
        dockerfile = REPOSITORY / "images" / image / "Dockerfile"
        self("build", *self._argument_flags(), *flags, "--file", dockerfile, "--tag", reference, REPOSITORY)

    def _argument_flags(self):
        for name, value in (self.defaults | arguments()).items():
            if name in ("PIP_CERT", "PIP_FIND_LINKS") and os.path.exists(value):  # noqa: PTH110
                if not self.can_mount:
                    continue
                yield f"--volume={Path(value).resolve()}:/run/{name}:ro"
                value = f"/run/{name}"
            yield f"--build-arg={name}={value}"
