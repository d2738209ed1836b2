"""Follows the README with real Docker and a real registry: `make images PUSH=1`, `helm install` and `helm test`."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.testbed import images, lifecycle, tools
from tests.testbed.cache import CACHE, REPOSITORY
from tests.testbed.cluster import CHART, SMALL_VALUES, SYSTEM
from tests.testbed.commands import run, run_aloud, say, wait_until
from tests.testbed.node import cgroups

_PACKAGES = ("docker.io", "docker-cli", "docker-buildx", "docker-registry")


def check():
    packages = tools.debian_packages("docker", "trixie", *_PACKAGES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        storage = {"filesystem": {"rootdirectory": f"{scratch}/registry"}}
        settings = Path(scratch, "registry.json")
        settings.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": address}}))
        registry = (packages / "usr/bin/docker-registry", "serve", settings)
        with _running("registry", registry), _docker(packages, Path(scratch)) as environment:
            _build_and_push(environment, f"{address}/team", Path(scratch))
        # The node has a loopback of its own, on which the same registry is started again.
        with lifecycle.running() as cluster, _running("registry", (*cluster.inside("--net"), *registry)):
            _install_and_test(cluster, f"{address}/team", Path(scratch))


@contextlib.contextmanager
def _running(name, command, **options):
    with (
        (CACHE / f"{name}.log").open("w") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options) as process,
    ):
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def _docker(packages, scratch):
    """Runs a daemon that changes nothing of the machine's network, and yields the environment that reaches it."""
    host = f"unix://{scratch}/docker.sock"
    (scratch / "config.json").write_text(
        json.dumps({"cliPluginsExtraDirs": [f"{packages}/usr/libexec/docker/cli-plugins"]})
    )
    path = os.pathsep.join([f"{packages}/usr/bin", f"{packages}/usr/sbin", tools.search_path()])
    environment = os.environ | {"PATH": path, "DOCKER_HOST": host, "DOCKER_CONFIG": str(scratch)}
    groups = cgroups.create("mpstrain-docker")
    daemon = (
        *("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
        *(sys.executable, "-m", "tests.platforms.docker", json.dumps(groups, default=str)),
        *("dockerd", f"--host={host}", f"--data-root={scratch}/docker", "--config-file=/dev/null"),
        *("--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"),
    )
    with contextlib.ExitStack() as stack:
        stack.callback(run, "rm", "-rf", scratch / "docker")
        stack.callback(cgroups.remove, groups)
        stack.enter_context(_running("dockerd", daemon, env=environment, cwd=REPOSITORY))
        wait_until(
            lambda: run("docker", "info", env=environment, check=False).returncode == 0,
            "Docker",
            explain=lambda: (CACHE / "dockerd.log").read_text()[-3000:],
        )
        yield environment


def _build_and_push(environment, registry, scratch):
    # The testbed's base stands in for the public Python image, which needs Docker Hub.
    images.with_base()("push", "--quiet", images.BASE, f"docker-archive:{scratch}/base.tar:{images.BASE}")
    run("docker", "load", f"--input={scratch}/base.tar", env=environment)
    variables = environment | {"BASE": images.BASE, "BUILD_FLAGS": "--network=host"}
    run_aloud("make", "images", f"REGISTRY={registry}", "PUSH=1", env=variables, cwd=REPOSITORY)


def _install_and_test(cluster, registry, scratch):
    release = ("mpstrain", "-n", "mpstrain")
    (scratch / "small.json").write_text(json.dumps(SMALL_VALUES))
    cluster.helm("uninstall", "mpstrain", "-n", SYSTEM, "--wait")
    cluster.kubectl("delete", "crd", "cudampstrainings.mpstrain.dev")
    try:
        values = f"--set=image.registry={registry}", f"--values={scratch}/small.json"
        cluster.helm("install", "mpstrain", CHART, "-n", "mpstrain", "--create-namespace", *values)
        say("the node pulls the images for `helm test`")
        cluster.helm("test", *release, "--timeout=45m")
    finally:
        print(cluster.kubectl("logs", "-n", "mpstrain", "mpstrain-test", check=False).stdout)
        print(cluster.kubectl("get", "events", "-n", "mpstrain", "--field-selector=reason=Pulled").stdout)
        cluster.helm("uninstall", *release, "--wait", check=False)
        cluster.kubectl("delete", "crd/cudampstrainings.mpstrain.dev", "namespace/mpstrain", check=False)
        pulled = [name for name in run(*cluster.ctr(), "images", "list", "--quiet").stdout.split() if registry in name]
        run(*cluster.ctr(), "images", "remove", *pulled, check=False)
        cluster.install()


if __name__ == "__main__":
    # This is the first process of the daemon's namespaces, which then sees only cgroups and a /run of its own.
    cgroups.enter(json.loads(sys.argv[1]))
    cgroups.mount_inside(list(json.loads(sys.argv[1])))
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    sys.exit(subprocess.call(sys.argv[2:]))
