#!/usr/bin/env -S python3 -IS
"""A stand-in for nvidia-cuda-mps-server: it names its GPUs and lives as long as its daemon.

SIGUSR1 stands for a fatal fault in a client's kernel.
"""

import os
import signal
import sys


def visible():
    gpus = [gpu for gpu in os.environ.get("SIMULATED_GPUS", "").split(",") if gpu]
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        return gpus
    entries = [entry for entry in wanted.split(",") if entry]
    return [g for e in entries for i, g in enumerate(gpus) if e == str(i) or g.startswith(e)]


if not visible():
    sys.exit("no CUDA-capable device is detected")
if "server-exits" in os.environ.get("SIMULATED_FAULTS", ""):
    sys.exit("CUDA-capable device(s) is/are busy or unavailable")
signal.signal(signal.SIGUSR1, lambda *_: print("fault", flush=True))
print(",".join(visible()), flush=True)
sys.stdin.read()
