"""Copies run directories off their claims. What comes from the cluster is untrusted."""

import logging
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from typing import IO

from pydantic import ValidationError

from mpstrain.contract.config.keys import invalid
from mpstrain.contract.resource.pod import RUNS_DIR
from mpstrain.contract.resource.spec import OUTPUT_ANNOTATION, RUN_LABEL
from mpstrain.contract.resource.status import Output
from mpstrain_operator.kubectl.client import RUNS, Kubectl, failure
from mpstrain_operator.kubectl.helper import helper
from mpstrain_operator.kubectl.remote import END_MARK

log = logging.getLogger("mpstrain.kubectl")


def locate(kubectl: Kubectl, names: list[str], selector: str | None) -> list[Output]:
    """Where the results lie. A deleted run is found by its claim, which carries its name and labels."""
    runs = kubectl.get(RUNS, *names, selector=selector)
    outputs = {}
    for run in runs:
        if (output := run.get("status", {}).get("output")) and output.get("claimName"):
            outputs[output["path"]] = Output.model_validate(output)
        elif names:
            raise invalid(f"{run['metadata']['name']} has no claim: it is a probe, ephemeral, or has not begun.")
    deleted = set(names) - {run["metadata"]["name"] for run in runs}
    unknown = set(deleted)
    for claim in kubectl.get("pvc", selector=selector or RUN_LABEL) if selector or deleted else ():
        metadata = claim["metadata"]
        called = {metadata["name"], metadata.get("labels", {}).get(RUN_LABEL)}
        if selector or called & deleted:
            try:
                stored = Output.model_validate_json(metadata.get("annotations", {}).get(OUTPUT_ANNOTATION, ""))
            except ValidationError:
                continue
            outputs.setdefault(stored.path, stored)
            unknown -= called
    if unknown or not outputs:
        wanted = f"is called {min(unknown)}" if unknown else f"matches {selector}"
        raise invalid(f"no run, and no claim of a deleted one, {wanted}. Check the namespace.")
    return list(outputs.values())


def fetch(kubectl: Kubectl, output: Output, folder: Path, *, with_replay: bool) -> Path:
    if not re.fullmatch(r"[a-z0-9][-a-z0-9]*", output.path):
        raise failure(f"{output.path!r:.80} is not the name of a run directory.")
    folder.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=folder, prefix=".fetching-") as scratch,
        tempfile.TemporaryFile() as errors,
    ):
        with helper(kubectl, output) as call:
            words = [*call, "send", f"{RUNS_DIR}/{output.path}", "yes" if with_replay else ""]
            with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors) as sender:
                try:
                    assert sender.stdout is not None
                    whole = unpack(sender.stdout, Path(scratch, "new"))
                    sender.communicate()
                finally:
                    sender.kill()
        if not whole:
            errors.seek(0)
            raise failure(f"{output.path} was not fetched: {errors.read().decode(errors='replace') or 'cut short'}")
        return replace(folder / output.path, Path(scratch, "new"))


def unpack(stream: IO[bytes], folder: Path) -> bool:
    """Plain files below `folder`, and nothing else. Returns whether all of them arrived."""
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
    """An earlier copy gives way, but what only it holds, such as a video, is carried over."""
    if target.is_symlink() or target.is_file():
        raise invalid(f"{target} is a link or a file, not an earlier copy. Move it, or fetch to another folder.")
    for path in sorted(target.rglob("*")):
        kept = new / path.relative_to(target)
        if not os.path.lexists(kept) and (path.is_symlink() or not path.is_dir()):
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, kept, follow_symlinks=False)
    old = new.with_name("old")
    try:
        if target.exists():
            target.rename(old)
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
    return target
