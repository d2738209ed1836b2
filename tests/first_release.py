"""The source of the first release, from git's history."""

import shutil

import pytest

from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import run

COMMIT = "a18e71d"


def unpack(folder):
    archive = folder / "release.tar"
    if run("git", "archive", "-o", archive, COMMIT, cwd=REPOSITORY, check=False).returncode:
        pytest.skip(f"this checkout's history does not reach back to {COMMIT}")
    shutil.unpack_archive(archive, folder / "release")
    return folder / "release"
