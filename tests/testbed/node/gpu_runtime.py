"""A stand-in for NVIDIA's container runtime: NVIDIA_VISIBLE_DEVICES=all shows a container every simulated GPU."""

import json
import sys
from pathlib import Path

from tests.testbed import drivers
from tests.testbed.node import layout

path = Path(sys.argv[sys.argv.index("--bundle") + 1], "config.json")
container = json.loads(path.read_text())
if "NVIDIA_VISIBLE_DEVICES=all" in container["process"]["env"]:
    container["process"]["env"].append(f"SIMULATED_GPUS={','.join(layout.GPUS)}")
    source = str(drivers.simulated_driver())
    container["mounts"].append({"source": source, "destination": "/usr/local/nvidia", "options": ["ro", "bind"]})
    path.write_text(json.dumps(container))
