"""What processes have asked of the simulated GPU, as they count it in SIMULATED_STATE."""

import collections
import contextlib
import os
import struct
from pathlib import Path

# As `Counts` in simulated/device.h.
_FIELDS = ("launches", "graph_launches", "graph_nodes", "waits", "uploaded_bytes", "downloaded_bytes", "device_bytes")


def read(folder, pids="*"):
    """The sums over those processes so far."""
    total = collections.Counter()
    for file in folder.glob(str(pids)):
        if data := file.read_bytes():
            total.update(dict(zip(_FIELDS, struct.unpack(f"{len(_FIELDS)}q", data), strict=True)))
    return total


def clear(folder):
    """Forgets the processes so far, which must have ended."""
    for file in folder.iterdir():
        file.unlink()


@contextlib.contextmanager
def of_this_process():
    """Gives counts that are filled in when the block ends, with what it has used."""
    folder, used = Path(os.environ["SIMULATED_STATE"]), collections.Counter()
    used.subtract(read(folder, os.getpid()))
    yield used
    used.update(read(folder, os.getpid()))
