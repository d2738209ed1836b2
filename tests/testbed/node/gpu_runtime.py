"""A stand-in for NVIDIA's container runtime: NVIDIA_VISIBLE_DEVICES=all shows a container every simulated GPU."""

import json
import sys
from pathlib import Path

from tests.testbed.node import layout
from tests.testbed.node.gpu_access import grant

path = Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
container = json.loads(path.read_text())
if "NVIDIA_VISIBLE_DEVICES=all" in container["process"]["env"]:
    variables, mounts = grant(layout.GPUS)
    container["process"]["env"] += [f"{name}={value}" for name, value in variables.items()]
    container["mounts"] += [
        {"source": outside, "destination": inside, "options": ["ro", "bind"]} for inside, outside in mounts.items()
    ]
    path.write_text(json.dumps(container))
