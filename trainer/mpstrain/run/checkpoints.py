"""Stores checkpoints as folders that appear whole or not at all, with a checksum for each file."""

import hashlib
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

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from mpstrain.api.errors import InputError, MpstrainError, Reason
from mpstrain.api.report import Record, checkpoint_path
from mpstrain.host.files import sync_directory
from mpstrain.run import layout, migrations, records, snapshot

log = logging.getLogger(__name__)

# A file is given as the parts of its bytes, in order.
Parts = Iterable[bytes | memoryview]
# This callback runs between the blocks of a long write. It ends the write by raising.
GoOn = Callable[[], None]

_OWN_FILES = (layout.MANIFEST, layout.STATE, layout.POLICY, layout.REPLAY)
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


def write(
    directory: Path, iteration: int, state: bytes, policy: bytes, replay: Parts | None, go_on: GoOn = lambda: None
) -> Path:
    path = directory / checkpoint_path(iteration)
    files = {layout.STATE: [state], layout.POLICY: [policy]} | ({} if replay is None else {layout.REPLAY: replay})
    with _scratch_folder(directory) as scratch:
        checksums = {name: _write_synced(scratch / name, parts, go_on) for name, parts in files.items()}
        _write_manifest(scratch, checksums)
        scratch.rename(path)
        sync_directory(path.parent)
        sync_directory(directory)
    return path


def add_replay(checkpoint: Path, parts: Parts, go_on: GoOn) -> None:
    """Until the replay is whole, the checkpoint is sound without it."""
    name = layout.REPLAY
    with _scratch_folder(checkpoint.parents[1]) as scratch:
        checksum = _write_synced(scratch / name, parts, go_on)
        (scratch / name).rename(checkpoint / name)
        _write_manifest(checkpoint, records.read(Manifest, checkpoint / layout.MANIFEST).checksums | {name: checksum})


def prune(directory: Path, keep: int) -> None:
    """Deletes all but the newest checkpoints. What a user has put in one is kept, and a link's target is left alone."""
    for old in layout.checkpoints(directory)[keep:]:
        with _scratch_folder(directory) as scratch:
            others = [] if old.is_symlink() else [path for path in old.glob("[!.]*") if path.name not in _OWN_FILES]
            if others:
                kept = Path(tempfile.mkdtemp(prefix=f"kept-from-{old.name}-", dir=old.parent))
                kept.chmod(old.stat().st_mode)
                for path in others:
                    path.rename(kept / path.name)
            old.rename(scratch / old.name)


def has_replay(checkpoint: Path) -> bool:
    return layout.REPLAY in records.read(Manifest, checkpoint / layout.MANIFEST).checksums


def read_header(checkpoint: Path) -> snapshot.Header:
    return snapshot.load(checkpoint / layout.POLICY).header


def read_state(checkpoint: Path, algorithm: str) -> dict[str, Tensor]:
    unrecorded = {name: torch.tensor(value) for name, value in migrations.unrecorded_state(algorithm).items()}
    return unrecorded | safetensors.torch.load_file(checkpoint / layout.STATE)


def read_replay(checkpoint: Path, into: memoryview) -> None:
    with (checkpoint / layout.REPLAY).open("rb") as file:
        file.readinto(into)


def resume_point(directory: Path) -> Path | None:
    """Returns the newest sound checkpoint."""
    candidates = layout.checkpoints(directory)
    return _first_sound(candidates, need_replay=True) if candidates else None


def set_aside_after(directory: Path, iteration: int) -> None:
    """The checkpoints after the one that is resumed are damaged. They are renamed, and never deleted."""
    for damaged in layout.checkpoints(directory):
        if damaged > directory / checkpoint_path(iteration):
            damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{time.time_ns()}"))


def starting_point(source: Path, *, weights_only: bool) -> Path:
    """Returns the checkpoint to start from. `source` is a run directory or a checkpoint, and is only read."""
    candidates = [source] if (source / layout.MANIFEST).exists() else layout.checkpoints(source)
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
        manifest = records.read(Manifest, path / layout.MANIFEST)
    except records.FromANewerRelease:
        raise
    except InputError:
        raise _Damaged(f"{layout.MANIFEST} is missing or damaged") from None
    with_replay = need_replay and layout.REPLAY in manifest.checksums
    for name in (layout.STATE, layout.POLICY, *([layout.REPLAY] if with_replay else [])):
        try:
            with (path / name).open("rb") as file:
                digest = hashlib.file_digest(file, xxhash.xxh3_128)
        except OSError as error:
            raise _Damaged(f"{name} cannot be read ({error.strerror})") from None
        if digest.hexdigest() != manifest.checksums.get(name):
            raise _Damaged(f"{name} does not match its checksum")
    return path


@contextmanager
def _scratch_folder(directory: Path) -> Iterator[Path]:
    """Yields a folder that is empty at first, and gone afterwards. What a kill leaves in it is never read."""
    scratch = directory / layout.CHECKPOINTS / _SCRATCH
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        yield scratch
    except OSError as error:
        last = "".join(f" {kept.name} is intact." for kept in layout.checkpoints(directory)[:1])
        raise MpstrainError(
            Reason.STORAGE_FAILED,
            f"could not write a checkpoint to {directory.resolve() / layout.CHECKPOINTS}: {error.strerror}.{last} "
            "Check that you can write there, and that it has room for one more than training.keep_checkpoints.",
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_manifest(folder: Path, checksums: dict[str, str]) -> None:
    records.write(Manifest(checksums=checksums), folder / layout.MANIFEST)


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


def host_copy(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def join_groups(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Puts named groups of tensors into one flat mapping, as a safetensors file holds them."""
    return host_copy({f"{label}/{name}": t for label, tensors in groups.items() for name, t in tensors.items()})


def group_of(flat: Mapping[str, Tensor], label: str) -> dict[str, Tensor]:
    return {name.removeprefix(f"{label}/"): t for name, t in flat.items() if name.startswith(f"{label}/")}
