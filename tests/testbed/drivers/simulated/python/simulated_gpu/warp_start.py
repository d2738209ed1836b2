"""Keeps Warp's native library from complaining that the stand-in driver lacks what its own CUDA runtime needs."""

import os

from warp._src import context


def hide_missing_driver():
    start = context.Runtime.__init__

    def start_quietly(runtime):
        stderr = os.dup(2)
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
        try:
            start(runtime)
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)

    context.Runtime.__init__ = start_quietly
