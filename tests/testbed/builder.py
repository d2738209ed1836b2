"""Runs the Dockerfiles of images/ with the testbed's own buildah. Users have images/build.sh."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import run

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

    def __call__(self, subcommand, *words):
        """Runs a subcommand, and returns its output."""
        return run(*self.command, subcommand, *self.flags.get(subcommand, ()), *words).stdout.strip()

    def build(self, image, reference, *flags):
        dockerfile = REPOSITORY / "images" / image / "Dockerfile"
        self("build", *self._argument_flags(), *flags, "--file", dockerfile, "--tag", reference, REPOSITORY)

    def _argument_flags(self):
        for name, value in (self.defaults | arguments()).items():
            if name in ("PIP_CERT", "PIP_FIND_LINKS") and os.path.exists(value):  # noqa: PTH110
                yield f"--volume={Path(value).resolve()}:/run/{name}:ro"
                value = f"/run/{name}"
            yield f"--build-arg={name}={value}"
