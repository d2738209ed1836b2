"""This is where the `mpstrain` command starts."""

import gc
import os
import signal
import sys


def main() -> None:
    # This comes first because, as a container's first process, Python ignores a SIGTERM that has no handler.
    # The imports leave nothing to clean up, and an exception in the middle of one would print a traceback.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: os._exit(128 + received))
    from mpstrain.cli.main import app
    from mpstrain.cli.shell import run_app
    from mpstrain.host import console

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.stderr = console.lossy(sys.stderr)
    try:
        run_app(app)
    finally:
        # Python's last garbage collection takes seconds once torch is loaded, and all that while a pod holds its GPU.
        gc.freeze()


if __name__ == "__main__":
    main()
