"""Downloads and builds happen once, outside the repository, in whichever process asks first."""

import fcntl
import hashlib
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
# Kubernetes refuses a path with ".." in it.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "mpstrain-testbed"


def digest(*parts):
    """A short name for the contents of these files and the text of anything else."""
    total = hashlib.sha256()
    for part in parts:
        total.update(part.read_bytes() if isinstance(part, Path) else repr(part).encode())
    return total.hexdigest()[:12]


@contextmanager
def locked(name):
    path = CACHE / "locks" / name.replace("/", "-")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name, build):
    """Return the cache's folder `name`, which `build(folder)` fills the first time."""
    folder = CACHE / name
    # Built in place, with a mark at the end: conda packages record where they were installed.
    complete = folder / ".complete"
    with locked(name):
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            build(folder)
            complete.touch()
    return folder
