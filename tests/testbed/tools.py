"""The programs that the testbed runs, fetched from conda-forge and Debian on first use."""

import asyncio
import os

from tests.testbed import debian
from tests.testbed.cache import CACHE, cached, digest
from tests.testbed.commands import TestbedError, run, say

KUBERNETES = os.environ.get("TESTBED_KUBERNETES") or "1.34.3"
# Before 1.34 the testbed has no DRA, and no admission policies that change objects.
HAS_DRA = int(KUBERNETES.split(".")[1]) >= 34
HELM = {3: "3.19", 4: "4.2"}
# Trixie's, because bookworm's containerd has no CDI. They run on bookworm too.
NODE_PACKAGES = ("busybox-static", "containerd", "containernetworking-plugins", "etcd-server")


def helm(major=4):
    return _conda("helm", f"kubernetes-helm={HELM[major]}") / "bin/helm"


def actionlint():
    return _conda("actionlint", "actionlint") / "bin/actionlint"


def prometheus():
    """The folder with Prometheus and promtool. They are Debian's, because conda-forge's package has no promtool."""
    return debian_packages("prometheus", "trixie", "prometheus", "promtool") / "usr/bin"


def kubernetes():
    """The folder with kubectl, the kubelet and the control plane."""
    specs = (f"kubernetes-{part}={KUBERNETES}" for part in ("client", "node", "server"))
    return _conda("kubernetes", *specs) / "bin"


def container_tools():
    """The prefix with buildah and runc."""
    return _conda("containers", "buildah=1.43", "runc=1.4")


def node_packages():
    """A folder laid out as `/`, with containerd, the CNI plugins, etcd and busybox."""
    return debian_packages("node", "trixie", *NODE_PACKAGES)


def build_packages():
    """A folder laid out as `/`, with mmdebstrap and the network helper that buildah insists on."""
    return debian_packages("build", "bookworm", "mmdebstrap", "netavark")


def mmdebstrap(*words, scratch):
    """Makes a small root file system, and reaches the mirror as this machine does."""
    programs = build_packages() / "usr/bin"
    proxy_and_checks = ("Acquire::http", "Acquire::Check-Date", "Acquire::Check-Valid-Until")
    settings = run("apt-config", "dump", "--no-empty", *proxy_and_checks).stdout.splitlines()
    run(
        *("unshare", "--mount", "perl", programs / "mmdebstrap"),
        *("--mode=root", "--variant=apt"),
        "--dpkgopt=force-unsafe-io",
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        *(f"--aptopt={setting}" for setting in settings),
        *words,
        env=os.environ | {"TMPDIR": str(scratch), "PATH": f"{programs}:{os.environ['PATH']}"},
    )


def search_path():
    """A PATH on which the node finds its programs before any of the machine's."""
    folders = (kubernetes(), node_packages() / "usr/bin", container_tools() / "bin")
    return os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin", "/sbin"])


def debian_packages(name, suite, *packages):
    def fetch(folder):
        say(f"fetching {', '.join(packages)} from Debian")
        debian.unpack(suite, "main", packages, folder)

    return cached(f"tools/{name}-{digest(suite, packages)}", fetch)


def _conda(name, *specs):
    async def install(folder):
        import rattler

        say(f"fetching {', '.join(specs)} from conda-forge")
        try:
            records = await rattler.solve(
                ["conda-forge"],
                specs,
                gateway=rattler.Gateway(cache_dir=CACHE / "conda/index"),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(records, folder, cache_dir=CACHE / "conda/packages", show_progress=False)
        except Exception as error:  # rattler's errors share no narrower base class.
            raise TestbedError(f"could not fetch {', '.join(specs)}: {error}") from None

    return cached(f"tools/{name}-{digest(specs)}", lambda folder: asyncio.run(install(folder)))
