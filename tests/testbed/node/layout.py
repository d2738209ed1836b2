"""Where the node keeps things, and its addresses. All of them exist inside its own namespaces only."""

from tests.testbed.cache import CACHE

# Made afresh for each cluster.
STATE = CACHE / "cluster"
KUBECONFIG = STATE / "kubeconfig"
INNER_KUBECONFIG = STATE / "kubeconfig-inside"
AUDIT_LOG = STATE / "logs/audit.jsonl"
# Kept between clusters, so that images are unpacked once.
IMAGE_STORE = CACHE / "containerd"

NAME = "testbed"
ADDRESS = "10.244.0.1"
POD_RANGE = "10.244.0.0/22"
SERVICE_RANGE, API_ADDRESS = "10.96.0.0/24", "10.96.0.1"

GPUS = ("GPU-51a00000-0000-4000-8000-00000000000a", "GPU-51a00000-0000-4000-8000-00000000000b")
DRA_DRIVER = "gpu.nvidia.com"
# On a namespace, it names the stand-in that DRA gives its pods: simulated (the default) or real.
DRIVER_LABEL = "testbed.invalid/driver"
