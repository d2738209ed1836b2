"""Checkpoints as folders that appear whole or not at all, with a checksum for each file."""

import logging
import os
import shutil
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import xxhash

from mpstrain.contract.errors import InputError, MpstrainError
from mpstrain.contract.evidence import Record
from mpstrain.contract.reasons import Reason
from mpstrain.host.files import sync_directory
from mpstrain.results import run_files

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
STATE = "state.safetensors"
_BLOCK_BYTES = 2**24


class Manifest(Record):
    schema_version: Literal[1] = 1
    # XXH3-128, by file name.
    checksums: dict[str, str]


class _Damaged(Exception):
    pass


def write(run: Path, iteration: int, files: Mapping[str, bytes | memoryview], keep: int) -> Path:
    """Older ones go only once the new one is safely on the disk."""
    folder = run / run_files.CHECKPOINTS
    path, scratch = folder / run_files.checkpoint_name(iteration), folder / ".partial"
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        with ThreadPoolExecutor(1) as helper:
            checksums = {name: helper.submit(xxhash.xxh3_128_hexdigest, data) for name, data in files.items()}
            for name, data in files.items():
                _write_synced(scratch / name, data)
        manifest = Manifest(checksums={name: job.result() for name, job in checksums.items()})
        _write_synced(scratch / MANIFEST, manifest.model_dump_json(indent=1).encode())
        sync_directory(scratch)
        scratch.rename(path)
        sync_directory(folder)
        sync_directory(run)
        for old in run_files.checkpoints(run)[keep:]:
            shutil.rmtree(old.rename(scratch))
    except OSError as error:
        shutil.rmtree(scratch, ignore_errors=True)
        last = "".join(f" {kept.name} is intact." for kept in run_files.checkpoints(run)[:1])
        raise MpstrainError(
            Reason.STORAGE_FAILED,
            f"could not write a checkpoint of {sum(map(len, files.values())):,} bytes to {folder}: "
            f"{error.strerror}.{last} Make room for {keep + 1} checkpoints, or lower training.keep_checkpoints.",
        ) from None
    return path


def resume_point(run: Path) -> Path | None:
    """The newest sound checkpoint. Damaged ones after it are set aside, and never deleted."""
    candidates = run_files.checkpoints(run)
    if not candidates:
        return None
    found = _first_sound(candidates, need_replay=True)
    for damaged in candidates[: candidates.index(found)]:
        damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{time.time_ns()}"))
    return found


def starting_point(source: Path, *, weights_only: bool) -> Path:
    """From a run directory or a checkpoint, which is only read."""
    candidates = [source] if (source / MANIFEST).exists() else run_files.checkpoints(source)
    if not candidates:
        raise InputError(
            Reason.CHECKPOINT_UNREADABLE,
            f"training.init_from={source} holds no checkpoint. Name a run directory or one of its checkpoints.",
        )
    return _first_sound(candidates, need_replay=not weights_only)


def _first_sound(candidates: list[Path], *, need_replay: bool) -> Path:
    for path in candidates:
        try:
            return _verify(path, need_replay)
        except _Damaged as damage:
            log.warning("skipping the checkpoint %s: %s.", path, damage)
            problem = damage
    raise InputError(
        Reason.CHECKPOINT_UNREADABLE,
        f"no checkpoint in {candidates[0].parent} can be used: {problem}. Restore one, or start a new run; "
        "training.init_from with training.init_weights_only=true needs no replay.",
    )


def _verify(path: Path, need_replay: bool) -> Path:
    try:
        manifest = run_files.read(Manifest, path / MANIFEST)
    except InputError as error:
        if run_files.NEWER in error.message:
            raise
        raise _Damaged(f"{MANIFEST} is missing or damaged") from None
    for name in (STATE, run_files.POLICY, *([run_files.REPLAY] if need_replay else [])):
        digest = xxhash.xxh3_128()
        try:
            with (path / name).open("rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    digest.update(block)
        except OSError as error:
            raise _Damaged(f"{name} cannot be read ({error.strerror})") from None
        if digest.hexdigest() != manifest.checksums.get(name):
            raise _Damaged(f"{name} does not match its checksum")
    return path


def _write_synced(path: Path, data: bytes | memoryview) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
