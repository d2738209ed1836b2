"""The programs that the testbed runs, fetched from conda-forge and Debian on first use."""

import asyncio
import os

from tests.testbed import debian
from tests.testbed.cache import CACHE, cached, digest
from tests.testbed.commands import TestbedError, say

KUBERNETES = "1.34.3"
HELM = {3: "3.19", 4: "4.2"}
# Trixie's, because bookworm's containerd has no CDI. They run on bookworm too.
NODE_PACKAGES = ("busybox-static", "containerd", "containernetworking-plugins", "etcd-server")


def helm(major=4):
    return _conda("helm", f"kubernetes-helm={HELM[major]}") / "bin/helm"


def actionlint():
    return _conda("actionlint", "actionlint") / "bin/actionlint"


def kubernetes():
    """The folder with kubectl, the kubelet and the control plane."""
    specs = (f"kubernetes-{part}={KUBERNETES}" for part in ("client", "node", "server"))
    return _conda("kubernetes", *specs) / "bin"


def container_tools():
    """The prefix with buildah and runc."""
    return _conda("containers", "buildah=1.43", "runc=1.4")


def node_packages():
    """A folder laid out as `/`, with containerd, the CNI plugins, etcd and busybox."""
    return _debian("node", "trixie", *NODE_PACKAGES)


def build_packages():
    """A folder laid out as `/`, with mmdebstrap and the network helper that buildah insists on."""
    return _debian("build", "bookworm", "mmdebstrap", "netavark")


def search_path():
    """A PATH on which the node finds its programs before any of the machine's."""
    folders = (kubernetes(), node_packages() / "usr/bin", container_tools() / "bin")
    return os.pathsep.join([*map(str, folders), os.environ["PATH"], "/usr/sbin", "/sbin"])


def _debian(name, suite, *packages):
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
