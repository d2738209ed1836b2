"""Gives two processes shared memory with no name, so a kill leaves nothing behind and /dev/shm's size is no limit."""

import ctypes
import mmap
import os
import sys
import tempfile

from mpstrain.api.errors import InputError, Reason

_MFD_CLOEXEC = 1


def create() -> int:
    """Returns an empty region, as a descriptor that a child can inherit before the size is known."""
    if sys.platform == "linux":
        # Conda's Pythons are built for an older C library, and so have no `os.memfd_create`.
        descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"mpstrain", _MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def attach(descriptor: int, size: int) -> mmap.mmap:
    try:
        if sys.platform == "linux":
            # Pages that are only promised would fail later, as a bus error.
            os.posix_fallocate(descriptor, 0, size)
        else:
            os.ftruncate(descriptor, size)
        return mmap.mmap(descriptor, size)
    except OSError as error:
        raise InputError(
            Reason.INSUFFICIENT_MEMORY,
            f"could not get {size:,} bytes of shared memory ({error.strerror}). "
            "Raise the memory limit, or lower algo.num_envs or training.env_steps_per_sync.",
        ) from None
