"""Derives random streams from the run's seed and a counter, so that a checkpoint needs only the counter.

A generator's own state would tie a checkpoint to the kind of device that wrote it.
"""

import hashlib


def derive(seed: int, purpose: str, counter: int = 0) -> int:
    digest = hashlib.blake2b(f"{seed}/{purpose}/{counter}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
