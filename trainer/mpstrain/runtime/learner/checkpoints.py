"""Stores checkpoints as folders that appear whole or not at all, with a checksum for each file."""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import xxhash

from mpstrain.contract.report.errors import InputError, MpstrainError
from mpstrain.contract.report.evidence import Record
from mpstrain.contract.report.reasons import Reason
from mpstrain.host.files import sync_directory, write_atomically
from mpstrain.results import run_files

log = logging.getLogger(__name__)

# A file is given as the parts of its bytes, in order.
Parts = Iterable[bytes | memoryview]
# This callback runs between the blocks of a long write. It ends the write by raising.
GoOn = Callable[[], None]

MANIFEST = "manifest.json"
STATE = "state.safetensors"
_OWN_FILES = (MANIFEST, STATE, run_files.POLICY, run_files.REPLAY)
_SCRATCH = ".partial"
_BLOCK_BYTES = 2**24
# At most this much waits in the page cache. A write that is given up must not hold back the one that follows it.
_UNSYNCED_BYTES = 2**26


class Manifest(Record):
    # From version 2 on, the replay may be missing, or may have been begun after the run's start.
    schema_version: Literal[1, 2] = 2
    # Each file's name maps to its XXH3-128 checksum.
    checksums: dict[str, str]


class _Damaged(Exception):
    pass


def check_writable(directory: Path) -> None:
    """Raises MpstrainError now for what would fail the first save, such as a link to a disk that is not mounted."""
    with _scratch_folder(directory):
        pass


def write(directory: Path, iteration: int, files: Mapping[str, Parts], go_on: GoOn = lambda: None) -> Path:
    folder = directory / run_files.CHECKPOINTS
    path = folder / run_files.checkpoint_name(iteration)
    with _scratch_folder(directory) as scratch:
        checksums = {name: _write_synced(scratch / name, parts, go_on) for name, parts in files.items()}
        _write_manifest(scratch, checksums)
        scratch.rename(path)
        sync_directory(folder)
        sync_directory(directory)
    return path


def add(checkpoint: Path, name: str, parts: Parts, go_on: GoOn) -> None:
    """Adds one more file to a checkpoint. Until the file is whole, the checkpoint is sound without it."""
    with _scratch_folder(checkpoint.parents[1]) as scratch:
        checksum = _write_synced(scratch / name, parts, go_on)
        (scratch / name).rename(checkpoint / name)
        _write_manifest(checkpoint, run_files.read(Manifest, checkpoint / MANIFEST).checksums | {name: checksum})


def prune(directory: Path, keep: int) -> None:
    """Deletes all but the newest checkpoints. What a user has put in one is kept, and a link's target is left alone."""
    for old in run_files.checkpoints(directory)[keep:]:
        with _scratch_folder(directory) as scratch:
            others = [] if old.is_symlink() else [path for path in old.glob("[!.]*") if path.name not in _OWN_FILES]
            if others:
                kept = Path(tempfile.mkdtemp(prefix=f"kept-from-{old.name}-", dir=old.parent))
                kept.chmod(old.stat().st_mode)
                for path in others:
                    path.rename(kept / path.name)
            old.rename(scratch / old.name)


def has_replay(checkpoint: Path) -> bool:
    return run_files.REPLAY in run_files.read(Manifest, checkpoint / MANIFEST).checksums


def resume_point(directory: Path) -> Path | None:
    """Returns the newest sound checkpoint. Damaged ones after it are set aside, and never deleted."""
    candidates = run_files.checkpoints(directory)
    if not candidates:
        return None
    found = _first_sound(candidates, need_replay=True)
    for damaged in candidates[: candidates.index(found)]:
        damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{time.time_ns()}"))
    return found


def starting_point(source: Path, *, weights_only: bool) -> Path:
    """Returns the checkpoint to start from. `source` is a run directory or a checkpoint, and is only read."""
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
    except run_files.FromANewerRelease:
        raise
    except InputError:
        raise _Damaged(f"{MANIFEST} is missing or damaged") from None
    with_replay = need_replay and run_files.REPLAY in manifest.checksums
    for name in (STATE, run_files.POLICY, *([run_files.REPLAY] if with_replay else [])):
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


@contextmanager
def _scratch_folder(directory: Path) -> Iterator[Path]:
    """Yields a folder that is empty at first, and gone afterwards. What a kill leaves in it is never read."""
    scratch = directory / run_files.CHECKPOINTS / _SCRATCH
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        yield scratch
    except OSError as error:
        last = "".join(f" {kept.name} is intact." for kept in run_files.checkpoints(directory)[:1])
        raise MpstrainError(
            Reason.STORAGE_FAILED,
            f"could not write a checkpoint to {directory.resolve() / run_files.CHECKPOINTS}: {error.strerror}.{last} "
            "Check that you can write there, and that it has room for one more than training.keep_checkpoints.",
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_manifest(folder: Path, checksums: dict[str, str]) -> None:
    write_atomically(folder / MANIFEST, Manifest(checksums=checksums).model_dump_json(indent=1).encode())


def _write_synced(path: Path, parts: Parts, go_on: GoOn) -> str:
    """Writes and syncs a file. Returns its checksum, which a second thread works out meanwhile."""
    digest, synced = xxhash.xxh3_128(), 0
    with path.open("wb") as file, ThreadPoolExecutor(1) as helper:
        for part in parts:
            for start in range(0, len(part), _BLOCK_BYTES):
                go_on()
                block = memoryview(part)[start : start + _BLOCK_BYTES]
                hashing = helper.submit(digest.update, block)
                file.write(block)
                if file.tell() - synced >= _UNSYNCED_BYTES:
                    os.fsync(file.fileno())
                    synced = file.tell()
                hashing.result()
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()
