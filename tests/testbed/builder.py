"""Runs the Dockerfiles of images/ with the testbed's own buildah. Users have images/build.sh."""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests.testbed.cache import REPOSITORY, digest
from tests.testbed.commands import run

IMAGES = ("operator", "mps", "trainer")
# The Dockerfiles' arguments, each taken from the variable of its name.
ARGUMENTS = ("BASE", "PIP_CERT", "PIP_INDEX_URL", "PIP_FIND_LINKS", "TORCH_INDEX_URL")
_PIP_SETTINGS = {"PIP_INDEX_URL": "index-url", "PIP_FIND_LINKS": "find-links", "TORCH_INDEX_URL": "extra-index-url"}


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
        with tempfile.NamedTemporaryFile("w") as secret:
            self("build", *self._argument_flags(secret), *flags, "--file", dockerfile, "--tag", reference, REPOSITORY)

    def _argument_flags(self, secret):
        settings = "[global]\n"
        for name, value in (self.defaults | arguments()).items():
            if name in ("PIP_CERT", "PIP_FIND_LINKS") and os.path.exists(value):  # noqa: PTH110
                yield f"--volume={Path(value).resolve()}:/run/{name}:ro"
                value = f"/run/{name}"
            if name in _PIP_SETTINGS:
                settings += f"{_PIP_SETTINGS[name]} = {value}\n"
            else:
                yield f"--build-arg={name}={value}"
        print(settings, file=secret, flush=True)
        yield from (f"--secret=id=pip,src={secret.name}", f"--build-arg=SOURCES={digest(settings)}")
