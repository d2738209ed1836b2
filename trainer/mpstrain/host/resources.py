"""Finds the CPU and memory that this process may really use, and adds up what runs need of them.

In a container, the usual calls show the whole node.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil


def cpu_count(root: Path = Path("/")) -> int:
    counts = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _groups("cpu", root):
        quota = _words(group / "cpu.max") or (_words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"))
        if len(quota) == 2 and quota[0].isdigit():
            counts.append(max(1, int(quota[0]) // int(quota[1])))
    return min(counts)


def free_memory(root: Path = Path("/")) -> int:
    """Returns how many bytes can still be allocated. The file cache counts as free."""
    amounts = [psutil.virtual_memory().available]
    for group in _groups("memory", root):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            held = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
            amounts.append(max(0, int(limit[0]) - sum(int(stat.get(name, 0)) for name in held)))
    return min(amounts)


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """Yields our cgroup and each one above it, in version 1 or 2. A container may see its own at the top."""
    for line in _words(root / "proc/self/cgroup", "\n"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (top / group for group in (own, *own.parents))


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return path.read_text().strip().split(separator)
    except OSError:
        return []


class Needs(NamedTuple):
    host: int
    device: int

    def fit_in(self, free: "Needs") -> bool:
        return self.host <= free.host and self.device <= free.device


class Wish(NamedTuple):
    """A member tells its pack this once its task is built, and before it allocates its replay.

    It counts what is still to come. What the member holds already shows in the free memory.
    """

    least: Needs
    # This is what it would take to keep the replay on the device, if that is a choice.
    preferred: Needs | None
    free_on_device: int | None


# This returns once the run may allocate, and says whether it may have what it prefers. It may raise InputError.
Admission = Callable[[Wish], bool]


def total(needs: Iterable[Needs]) -> Needs:
    listed = list(needs)
    return Needs(sum(need.host for need in listed), sum(need.device for need in listed))
