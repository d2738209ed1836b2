"""Where the nodes keep things, and their addresses. All of those exist inside the testbed's own namespaces only."""

from pathlib import Path
from typing import NamedTuple

from tests.testbed.cache import CACHE

# Made afresh for each cluster.
STATE = CACHE / "cluster"
KUBECONFIG = STATE / "kubeconfig"
INNER_KUBECONFIG = STATE / "kubeconfig-inside"
AUDIT_LOG = STATE / "logs/audit.jsonl"
SECOND_WANTED = STATE / "second-node-wanted"

NAME = "testbed"
ADDRESS = "10.244.0.1"
POD_RANGE = "10.244.0.0/22"
SERVICE_RANGE, API_ADDRESS = "10.96.0.0/24", "10.96.0.1"


class Node(NamedTuple):
    name: str
    folder: Path
    image_store: Path
    kubelet_port: int
    cgroup_root: str
    pod_addresses: tuple[str, str]


# The first node's images are kept between clusters, so that they are unpacked once.
FIRST = Node(NAME, STATE / "first", CACHE / "containerd", 10250, "/", ("10.244.0.2", "10.244.2.254"))
SECOND = Node("no-gpu", STATE / "second", STATE / "second/images", 10260, "/second", ("10.244.3.1", "10.244.3.254"))

GPUS = ("GPU-51a00000-0000-4000-8000-00000000000a", "GPU-51a00000-0000-4000-8000-00000000000b")
DRA_DRIVER = "gpu.nvidia.com"
# On a namespace, it names the stand-in that DRA gives its pods: simulated (the default) or real.
DRIVER_LABEL = "testbed.invalid/driver"
