"""A stand-in for a slow disk: `python -m tests.training.slow_disk BYTES_PER_SECOND train ...` runs mpstrain on one."""

import os
import stat
import sys
import time

from mpstrain.__main__ import main


def slow_down(bytes_per_second):
    """Each sync lasts until that rate would have written what the file has gained since its last."""
    fsync, synced = os.fsync, {}

    def slow_fsync(descriptor):
        started, file = time.monotonic(), os.fstat(descriptor)
        fsync(descriptor)
        if stat.S_ISREG(file.st_mode):
            before = synced.get(file.st_ino, 0)
            # A smaller file is a new one on a reused inode.
            gained = file.st_size - before if file.st_size > before else file.st_size
            synced[file.st_ino] = file.st_size
            time.sleep(max(0, started + gained / bytes_per_second - time.monotonic()))

    os.fsync = slow_fsync


if __name__ == "__main__":
    slow_down(float(sys.argv.pop(1)))
    main()
