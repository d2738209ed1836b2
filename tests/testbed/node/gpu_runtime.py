"""A stand-in for NVIDIA's container runtime, which shows a container the GPUs that NVIDIA_VISIBLE_DEVICES names."""

import json
import sys
from pathlib import Path

from tests.testbed.node import layout
from tests.testbed.node.gpu_access import grant

path = Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
container = json.loads(path.read_text())
asked = dict(entry.split("=", 1) for entry in container["process"]["env"]).get("NVIDIA_VISIBLE_DEVICES")
if named := [gpu for gpu in layout.GPUS if asked in ("all", gpu, f"runtime.nvidia.com/gpu={gpu}")]:
    variables, mounts = grant(named)
    container["process"]["env"] += [f"{name}={value}" for name, value in variables.items()]
    container["mounts"] += [
        {"source": outside, "destination": inside, "options": ["ro", "bind"]} for inside, outside in mounts.items()
    ]
    path.write_text(json.dumps(container))
