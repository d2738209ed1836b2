"""Runs `make demo` and `make test-fast` in a new root file system, with its own Python, as a user and as root."""

import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.testbed import debian, tools
from tests.testbed.cache import CACHE, REPOSITORY
from tests.testbed.commands import or_unavailable, run, run_aloud

_PACKAGES = "ca-certificates,debian-archive-keyring,g++,git,make,mount,openssl,perl,procps,python3-dev,python3-venv"
_USER = 1500
_SCRIPT = """
set -e
mount --bind {root} {root}
mount --rbind /dev {root}/dev
mount --rbind /sys {root}/sys
mount -t proc proc {root}/proc
mount --bind {cache} {root}{cache}
cd {root}
pivot_root . mnt
cd /src
setpriv --reuid={user} --regid={user} --clear-groups env HOME=/src/runs XDG_CACHE_HOME= make demo test-fast
XDG_CACHE_HOME={cache}/.. make demo test-fast
"""


class System(NamedTuple):
    suite: str
    components: str
    # The variable that names a mirror, and the mirror that is used without it.
    mirror: tuple[str, str | None]
    # The package of Debian's that has the archive's keys, and their file.
    keys: tuple[str, str]


UBUNTU = System(
    "noble",
    "main,universe",
    ("UBUNTU_MIRROR", "http://archive.ubuntu.com/ubuntu"),
    ("ubuntu-keyring", "ubuntu-archive-keyring.gpg"),
)
DEBIAN = System("trixie", "main", ("DEBIAN_MIRROR", None), ("debian-archive-keyring", "debian-archive-keyring.gpg"))


def check(system):
    with tempfile.TemporaryDirectory(dir=CACHE.parent) as scratch:
        root = Path(scratch, "root")
        with or_unavailable(f"cannot make a root file system of {system.suite}"):
            _bootstrap(system, root)
        run("git", "clone", "--quiet", REPOSITORY, root / "src")
        run("chown", "--recursive", f"{_USER}:{_USER}", root / "src")
        (root / CACHE.relative_to("/")).mkdir(parents=True)
        script = _SCRIPT.format(root=shlex.quote(str(root)), cache=shlex.quote(str(CACHE)), user=_USER)
        own = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root"}
        inherited = {name: value for name, value in os.environ.items() if name.startswith(("PIP_", "SSL_CERT"))}
        run_aloud("unshare", "--mount", "sh", "-c", script, env=inherited | own)


def _bootstrap(system, root):
    keys = tools.debian_packages("keys", "trixie", system.keys[0]) / "usr/share/keyrings" / system.keys[1]
    mirror = os.environ.get(*system.mirror) or debian.mirror()
    options = f"--include={_PACKAGES}", f"--components={system.components}", f"--keyring={keys}"
    tools.mmdebstrap(*options, system.suite, root, mirror, scratch=root.parent)
    # The new system reaches its packages as this machine does.
    for name in ("/etc/hosts", "/etc/ssl/certs/ca-certificates.crt"):
        shutil.copy(name, f"{root}{name}")
    if Path(wheels := os.environ.get("PIP_FIND_LINKS", "")).is_absolute():
        shutil.copytree(wheels, f"{root}{wheels}")
    with (root / "etc/passwd").open("a") as users:
        users.write(f"researcher:x:{_USER}:{_USER}::/src/runs:/bin/sh\n")
