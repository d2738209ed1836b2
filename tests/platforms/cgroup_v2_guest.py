"""Runs in the emulated machine: starts the node, runs a pod that reads its own limits, and stops the node."""

import os
import sys
from pathlib import Path

from tests.testbed import images, lifecycle
from tests.testbed.cluster import Cluster, manifest
from tests.testbed.commands import run, say, wait_until

PASSED = "A pod ran on cgroup v2"
# Emulation is some twenty times slower.
_SECONDS = 900


def main(sandbox_archive):
    assert lifecycle.obstacle() is None, lifecycle.obstacle()
    lifecycle.start_node(tied=True)
    cluster = Cluster(tag=None)
    cluster.wait_for_node(_SECONDS)
    say("the node is ready")
    run(*cluster.ctr(), "images", "import", sandbox_archive)
    container = {
        "name": "limits",
        "image": images.SANDBOX,
        "command": ["/bin/cat", "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/cpu.max"],
        "resources": {"limits": {"memory": "64Mi", "cpu": "500m"}},
    }
    wait_until(lambda: cluster.get("serviceaccount/default"), "the namespace's account", _SECONDS, 3)
    cluster.apply(manifest("v1", "Pod", "limits", spec={"restartPolicy": "Never", "containers": [container]}))

    def ended():
        return cluster.get("pod/limits")["status"]["phase"] in ("Succeeded", "Failed")

    wait_until(ended, "the pod to end", _SECONDS / 3, 5, lambda: cluster.kubectl("describe", "pod").stdout)
    limits = cluster.kubectl("logs", "limits").stdout.split()
    assert limits == [str(64 * 2**20), "50000", "100000"], limits
    lifecycle.down()
    assert not Path("/sys/fs/cgroup/mpstrain-testbed").exists(), "the node left its cgroup behind"
    print(f"{PASSED}, on Linux {os.uname().release}, and saw its limits.", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
