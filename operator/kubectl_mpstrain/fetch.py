"""Copies run directories from their claims to this machine.

A user's own code wrote them, so nothing in the archive is trusted to stay inside the target folder.
"""

import logging
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from typing import IO

from kubectl_mpstrain.client import Kubectl, failure
from kubectl_mpstrain.helper import helper
from kubectl_mpstrain.locate import Run
from kubectl_mpstrain.remote import END_MARK
from mpstrain.api.pod import RUNS_DIR
from mpstrain.config.keys import invalid
from mpstrain.run import exports, layout, records, trust

log = logging.getLogger("mpstrain.kubectl")


def fetch(kubectl: Kubectl, run: Run, folder: Path, member: str | None = None, *, with_replay: bool) -> Path:
    """Copies one run directory, or one member's, into `folder`, whole or not at all, and returns its path."""
    run.check_directory()
    path = run.path_of(member)
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder, prefix=".fetching-") as scratch,
        tempfile.TemporaryFile() as errors,
    ):
        with helper(kubectl, run) as call:
            command = [*call, "send", f"{RUNS_DIR}/{path}", "yes" if with_replay else ""]
            with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as sender:
                try:
                    assert sender.stdout is not None
                    complete = unpack(sender.stdout, Path(scratch, "new"))
                    sender.communicate()
                finally:
                    sender.kill()
        if not complete:
            errors.seek(0)
            raise failure(f"{path} was not fetched: {errors.read().decode(errors='replace') or 'cut short'}")
        _trust_tasks(Path(scratch, "new"))
        return replace(folder / path, Path(scratch, "new"))


def _trust_tasks(fetched: Path) -> None:
    """The user has chosen this run, so `play` may import its task."""
    for config in filter(None, map(records.config_if_sound, (fetched, *filter(Path.is_dir, fetched.iterdir())))):
        trust.add(config.task, config.started_in, config.inputs)


def unpack(stream: IO[bytes], folder: Path) -> bool:
    """Extracts the plain files that lie below `folder`, and returns whether the archive arrived complete."""
    folder.mkdir()
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=2**20) as archive:
            for member in archive:
                if member.name == END_MARK:
                    return True
                name = PurePosixPath(member.name)
                if not member.isreg() or name.is_absolute() or ".." in name.parts or re.search(r"[\\:]", member.name):
                    log.warning("skipping %r, which is not a plain file of the run.", member.name)
                    continue
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("wb") as file:
                    shutil.copyfileobj(archive.extractfile(member), file)  # type: ignore[arg-type]
    except tarfile.TarError:
        pass
    return False


def replace(target: Path, new: Path) -> Path:
    """Puts `new` in place of an earlier copy, and carries over files that only the earlier has, such as a video."""
    if target.is_symlink() or target.is_file():
        raise invalid(f"{target} is a link or a file, not an earlier copy. Move it, or fetch to another folder.")
    for earlier in filter(layout.is_run, (target, *target.glob("*/"))):
        if _newest(earlier) != _newest(new / earlier.relative_to(target)):
            exports.set_aside(earlier)
    for path in sorted(target.rglob("*")):
        destination = new / path.relative_to(target)
        # A run that has no summary is in a new attempt, and the copy's summary is of an earlier one.
        is_outdated = path.name == layout.SUMMARY and target in path.parents[:2] and destination.parent.is_dir()
        if not is_outdated and not os.path.lexists(destination) and (path.is_symlink() or not path.is_dir()):
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, destination, follow_symlinks=False)
    old = new.with_name("old")
    try:
        if target.exists():
            target.rename(old)
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
    return target


def _newest(run: Path) -> list[str]:
    return [checkpoint.name for checkpoint in layout.checkpoints(run)[:1]]
