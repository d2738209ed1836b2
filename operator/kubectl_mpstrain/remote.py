"""Holds the half of each transfer that runs in the helper pod.

The pod is sent this file's text, so the file may import only the standard library.
"""

import base64
import contextlib
import hashlib
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

END_MARK = ".end-of-results"
_IDLE_S = 60
_CHECKPOINTS = "checkpoints/iteration-*"
_NOT_RESULTS = r"code|init|kernel_caches_\w+|lost\+found|\..*"


def idle() -> None:
    """Keeps the pod alive, and returns once no transfer has run for a while, in case the plugin was killed."""
    last_busy = time.monotonic()
    while time.monotonic() - last_busy < _IDLE_S:
        time.sleep(1)
        if sum(name.isdigit() for name in os.listdir("/proc")) > 1:  # noqa: PTH208
            last_busy = time.monotonic()


def receive(folder: str, size: str, sha256: str) -> None:
    """Unpacks an archive from standard input. The folder appears whole or not at all."""
    target = Path(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch,
        tempfile.TemporaryFile(dir=scratch) as file,
    ):
        digest = hashlib.sha256()
        while file.tell() < int(size) and (block := sys.stdin.buffer.read(min(2**20, int(size) - file.tell()))):
            file.write(block)
            digest.update(block)
        if digest.hexdigest() != sha256:
            sys.exit("the upload arrived damaged or cut short")
        file.seek(0)
        with tarfile.open(fileobj=file) as archive:
            archive.extractall(Path(scratch, "code"))
        os.sync()
        if not target.exists():
            Path(scratch, "code").rename(target)


def send(folder: str, with_replay: str) -> None:
    """Writes a run directory to standard output."""
    root = Path(folder)
    if not root.is_dir():
        sys.exit("the run has written nothing yet")
    _send_files(lambda: root, bool(with_replay))


def send_checkpoint(folder: str, with_replay: str) -> None:
    """Writes the newest checkpoint of a run directory to standard output."""
    if not any(Path(folder).glob(_CHECKPOINTS)):
        members = sorted({path.parents[1].name for path in Path(folder).glob(f"*/{_CHECKPOINTS}")})
        sys.exit(f"choose a member, as in --from RUN/{members[0]}" if members else "the run has written no checkpoint")
    _send_files(lambda: max(Path(folder).glob(_CHECKPOINTS)), bool(with_replay))


def send_additions(folder: str, pattern: str, sizes: str) -> None:
    """Prints what the matching files hold beyond the sizes that the plugin has, which come as JSON.

    Each file takes one line of JSON, with its name, an offset, and its bytes from there on.
    """
    root, known = Path(folder), json.loads(sizes)
    for path in sorted([*root.glob(pattern), *root.glob(f"*/{pattern}")]):
        name = path.relative_to(root).as_posix()
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            # A file that has shrunk was begun anew.
            offset = file.seek(known.get(name, 0) if known.get(name, 0) <= path.stat().st_size else 0)
            if data := file.read():
                print(json.dumps([name, offset, base64.b64encode(data).decode()]))


def remove(root: str, *names: str) -> None:
    """Deletes these run directories, and prints the names of all else on the claim that may be someone's results."""
    for name in names:
        if Path(root, name).exists():
            shutil.rmtree(Path(root, name))
    others = (path.name for path in Path(root).iterdir())
    print(json.dumps(sorted(name for name in others if not re.fullmatch(_NOT_RESULTS, name))))


def _send_files(find_root: Callable[[], Path], with_replay: bool) -> None:
    """Opens every file before it sends any, as the trainer may add to a checkpoint, or prune it, meanwhile."""

    def listing(root: Path) -> list[Path]:
        return [path for path in sorted(root.rglob("*")) if _wanted(path, root, with_replay)]

    # A run holds each of its task's modules. The plugin imports this file too, on systems that lack `resource`.
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    while True:
        with contextlib.suppress(FileNotFoundError):
            root = find_root()
            paths = listing(root)
            files = {path.relative_to(root).as_posix(): path.open("rb") for path in paths}
            if listing(find_root()) == paths:
                break
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", bufsize=2**20) as archive:
        for name, file in files.items():
            archive.addfile(archive.gettarinfo(arcname=name, fileobj=file), file)
        archive.addfile(tarfile.TarInfo(END_MARK))


def _wanted(path: Path, root: Path, with_replay: bool) -> bool:
    hidden = any(part.startswith((".", "damaged-")) for part in path.relative_to(root).parts)
    return not hidden and not path.is_symlink() and path.is_file() and (with_replay or path.name != "replay.bin")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
