"""Where `mpstrain` starts."""

import signal
import sys


def main() -> None:
    # First of all: as a container's first process, Python ignores a SIGTERM that has no handler.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    from mpstrain.cli.main import app
    from mpstrain.cli.shell import run_app

    run_app(app)


if __name__ == "__main__":
    main()
