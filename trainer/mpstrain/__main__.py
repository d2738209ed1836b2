"""This is where the `mpstrain` command starts."""

import gc
import signal
import sys


def main() -> None:
    # This comes first because, as a container's first process, Python ignores a SIGTERM that has no handler.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    from mpstrain.cli.main import app
    from mpstrain.cli.shell import run_app

    try:
        run_app(app)
    finally:
        # Python's last garbage collection takes seconds once torch is loaded, and all that while a pod holds its GPU.
        gc.freeze()


if __name__ == "__main__":
    main()
