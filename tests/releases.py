"""The source of each release, from git's history."""

import shutil

import pytest

from tests.testbed.cache import REPOSITORY
from tests.testbed.commands import run

FIRST, SECOND = "a18e71d", "3727015"


def unpack(folder, commit):
    archive = folder / "release.tar"
    if run("git", "archive", "-o", archive, commit, cwd=REPOSITORY, check=False).returncode:
        pytest.skip(f"this checkout's history does not reach back to {commit}")
    shutil.unpack_archive(archive, folder / "release")
    return folder / "release"
