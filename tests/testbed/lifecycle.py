"""Starts and stops the cluster. A machine has at most one."""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys

import psutil

from tests.testbed import debian, drivers, images, tools
from tests.testbed.cache import REPOSITORY, locked
from tests.testbed.cluster import Cluster
from tests.testbed.commands import TestbedError, Unavailable, or_unavailable, run, say, wait_until
from tests.testbed.node import layout
from tests.testbed.node.keeper import NAMESPACES
from tests.testbed.node.layout import STATE

ENV_FILE = REPOSITORY / ".cluster/env"


def obstacle():
    """Why this machine cannot run the cluster, or None."""
    if sys.platform != "linux" or os.uname().machine != "x86_64":
        return "it needs Linux on x86-64"
    if os.geteuid() != 0:
        return "it needs root"
    if missing := [name for name in ("cc", "c++", "mount", "openssl", "perl", "unshare") if not shutil.which(name)]:
        return f"it needs {missing[0]}, which is not installed"
    if run("unshare", *NAMESPACES, "--cgroup", "--fork", "true", check=False).returncode:
        return "it needs the right to make namespaces, which this container lacks"
    return debian.obstacle()


def keeper():
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int((STATE / "keeper.pid").read_text()))
        if "tests.testbed.node.keeper" in process.cmdline():
            return process
    return None


def up(*, tied):
    """A cluster that runs today's source. If `tied`, a new one ends with this process at the latest.

    Raises Unavailable for any failure before the chart is installed.
    """
    if reason := obstacle():
        raise Unavailable(f"cannot start a cluster here: {reason}")
    with locked("cluster"):
        fresh = keeper() is None
        try:
            with or_unavailable("cannot start a cluster here"):
                # The node comes first, since it shows in seconds whether the images are worth their minutes.
                if fresh:
                    start_node(tied)
                Cluster(tag=None).wait_for_node()
                cluster = Cluster(images.build())
                cluster.load_images()
            cluster.prepare()
        except BaseException:
            if fresh:
                down()
            raise
    return cluster


@contextlib.contextmanager
def running():
    """Leaves running only a cluster that was running before."""
    found = keeper()
    cluster = up(tied=True)
    try:
        yield cluster
    finally:
        if not found:
            down()


def down():
    if process := keeper():
        process.terminate()
        wait_until(lambda: keeper() is None, "the node to end")
    ENV_FILE.unlink(missing_ok=True)
    # The logs stay, for a post-mortem.
    for name in ("first", "second", "volumes"):
        shutil.rmtree(STATE / name, ignore_errors=True)


def write_env_file():
    path = os.pathsep.join(map(str, (tools.kubernetes(), tools.helm().parent, REPOSITORY / ".venv/bin")))
    ENV_FILE.parent.mkdir(exist_ok=True)
    ENV_FILE.write_text(f'export KUBECONFIG={shlex.quote(str(layout.KUBECONFIG))} PATH={shlex.quote(path)}:"$PATH"\n')


def kubeconfig(port, token):
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(STATE / "cert.pem")}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "testbed",
            "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "testbed"}}],
            "clusters": [{"name": "testbed", "cluster": cluster}],
            "users": [{"name": "testbed", "user": {"token": token}}],
        }
    )


def start_node(tied):
    # Inside there is no network, so all is fetched first.
    tools.search_path()
    drivers.simulated_driver()
    drivers.real_driver(550)
    say("starting the node")
    shutil.rmtree(STATE, ignore_errors=True)
    STATE.mkdir(mode=0o700)
    (STATE / "logs").mkdir()
    names = ",".join(f"IP:{address}" for address in ("127.0.0.1", layout.ADDRESS, layout.API_ADDRESS))
    run(
        *("openssl", "req", "-x509", "-nodes", "-days", "365", "-subj", "/CN=testbed"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-addext", f"subjectAltName={names}"),
        *("-keyout", STATE / "key.pem", "-out", STATE / "cert.pem"),
    )
    token = secrets.token_hex(16)
    (STATE / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    layout.INNER_KUBECONFIG.write_text(kubeconfig(443, token))
    with socket.create_server(("127.0.0.1", 0)) as listener, (STATE / "logs/node.log").open("w") as log:
        layout.KUBECONFIG.write_text(kubeconfig(listener.getsockname()[1], token))
        layout.KUBECONFIG.chmod(0o600)
        process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "tests.testbed.node.keeper",
                str(listener.fileno()),
                "tied" if tied else "free",
            ],
            cwd=REPOSITORY,
            # A proxy of the machine's does not exist in there.
            env={name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    (STATE / "keeper.pid").write_text(str(process.pid))
    wait_until(lambda: (STATE / "second-node.inner-pid").exists() or process.poll() is not None, "the node")
    if process.poll() is not None:
        raise TestbedError(f"the node did not start:\n{(STATE / 'logs/node.log').read_text()}")
