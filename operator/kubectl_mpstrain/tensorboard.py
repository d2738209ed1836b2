"""Shows runs in a TensorBoard on this machine, which is fed with a growing copy of their metrics."""

import logging
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from kubectl_mpstrain.client import Kubectl, failure
from kubectl_mpstrain.locate import Run
from kubectl_mpstrain.tail import Tail
from mpstrain.contract.config.keys import invalid
from mpstrain.contract.report.errors import MpstrainError

log = logging.getLogger("mpstrain.kubectl")

_POLL_S = 5


def serve(kubectl: Kubectl, runs: list[Run], port: int) -> None:
    """Serves on the loopback address until it is interrupted."""
    if not find_spec("tensorboard"):
        raise invalid("TensorBoard is not installed here. Run `pip install tensorboard`.")
    tails = [Tail(kubectl, run, "events.out.tfevents.*") for run in runs]
    with tempfile.TemporaryDirectory(prefix="mpstrain-tensorboard-") as folder:
        # A resumed run has several files, and by default TensorBoard follows only the last.
        flags = f"--logdir={folder}", "--host=127.0.0.1", f"--port={port}", "--reload_multifile=true"
        with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *flags], stdout=sys.stderr) as board:
            try:
                print(f"http://127.0.0.1:{port}/", flush=True)
                while board.poll() is None:
                    for tail in tails:
                        _copy_what_is_new(tail, Path(folder, tail.run.name))
                    time.sleep(_POLL_S)
            finally:
                board.terminate()
    raise failure(f"TensorBoard has ended, with the message above. If port {port} is in use, give another --port.")


def _copy_what_is_new(tail: Tail, folder: Path) -> None:
    try:
        tail.refresh()
        additions = tail.read()
    except MpstrainError as error:
        log.warning("the metrics of %s cannot be read. %s", tail.run.name, error.message)
        return
    for name, offset, data in additions:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("ab" if offset else "wb") as file:
            file.write(data)
