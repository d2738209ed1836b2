"""Unpacks Debian packages into a folder, so that nothing is installed or started on the machine.

apt gets its own source and list folders, and the machine's package state is left as it was.
"""

import shutil
import tempfile
from pathlib import Path

from tests.testbed.commands import Unavailable, or_unavailable, run

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def mirror():
    """The Debian mirror that this machine uses, or else Debian's own, as on Ubuntu or with a list of mirrors."""
    targets = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    for uri in targets.stdout.split():
        if uri.startswith("http") and uri.rstrip("/").endswith("/debian"):
            return uri
    return "http://deb.debian.org/debian"


def obstacle():
    """Why this machine cannot fetch Debian's packages, or None."""
    if not shutil.which("apt-get"):
        return "it needs apt-get, as on Debian or Ubuntu"
    if not Path(KEYRING).exists():
        return "it needs Debian's keys: apt-get install debian-archive-keyring"
    return None


def unpack(suite, component, packages, folder):
    """Put the files of exactly these packages, without their dependencies, under `folder`."""
    if reason := obstacle():
        raise Unavailable(reason)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        for name in ("sources", "lists/partial", "cache"):
            (work / name).mkdir(parents=True)
        source = f"deb [signed-by={KEYRING}] {mirror()} {suite} {component}\n"
        (work / "sources" / "testbed.list").write_text(source)
        settings = {
            "Dir::Etc::SourceList": "/dev/null",
            "Dir::Etc::SourceParts": work / "sources",
            "Dir::State::Lists": work / "lists",
            "Dir::State::Status": "/dev/null",
            "Dir::Cache": work / "cache",
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
        with or_unavailable(f"cannot fetch {', '.join(packages)}"):
            run(*apt, "update", "--error-on=any")
            run(*apt, "download", *packages, cwd=work)
        for package in work.glob("*.deb"):
            run("dpkg-deb", "-x", package, folder)
